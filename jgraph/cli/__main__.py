from jgraph.cli import main

main()
