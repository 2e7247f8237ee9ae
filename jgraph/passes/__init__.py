"""`Graph -> Graph` rewrites that keep a graph's outputs."""
