import json

from jgraph.ir import Descriptor, GraphBuilder


def taking(metadata=None, **inputs):
    """A graph that only declares inputs, each as dims or (dims, dtype). A name among the dims may vary."""
    builder = GraphBuilder(metadata=metadata)
    for name, spec in inputs.items():
        dims, dtype = spec if isinstance(spec[0], tuple) else (spec, "float32")
        shape = tuple(2 if isinstance(dim, str) else dim for dim in dims)
        builder.input(name, Descriptor(shape, dtype, tuple(dim if isinstance(dim, str) else None for dim in dims)))
    return builder.build(list(inputs))


def write_tokenizer(folder, words):
    """A tokenizer.json that splits at spaces and numbers these words."""
    model = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(words)}, "unk_token": words[0]}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder / "tokenizer.json"
