"""The library's messages, with options in place of the Python arguments that they name."""

import re

_OPTIONS = {
    "batch_size=": "--batch-size",
    "classes=": "--classes",
    "floor=": "--floor",
    "labels=": "--labels",
    "measure=": "--measure",
    "opset=": "--opset",
    "output=": "--output-name",
    "outputs=": "--cut-at",
    "reference=": "--reference",
    "shapes=": "--shape",
    "size=": "--size",
    "target=": "--target",
    "jg.data.Text": "--tokenizer",
    "jg.evaluate": "jgraph evaluate",
    "jg.sensitivity": "jgraph sensitivity",
}
_PHRASES = {"Pass calibration data, or ranges= from jg.calibrate or jg.static_ranges.": "Give samples with --data."}
# A match inside quotes would be a user's own name. One with a value after it is no advice.
_ARGUMENT = re.compile(rf"(?<= )({'|'.join(map(re.escape, _OPTIONS))})(?=[ .,;)]|$)")


def with_option_names(message: str) -> str:
    """The message for someone at the command line."""
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _ARGUMENT.sub(lambda match: _OPTIONS[match[1]], f" {message}")[1:]
