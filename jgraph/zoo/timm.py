"""timm's pretrained weights, from the Hugging Face hub."""

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jgraph.errors import FileError, require

ROLES = {"weight": "weight", "bias": "bias", "running_mean": "mean", "running_var": "variance"}


def download_weights(repository: str, layout: str) -> dict[str, np.ndarray]:
    """A repository's weights, named and laid out as a Stream takes them. The hub's client caches the file."""
    hub = require("huggingface_hub", "a pretrained network")
    try:
        path = hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        # A download that is cut off raises whatever the HTTP library of this version of the client does.
        reason = str(error).strip().rstrip(".") or type(error).__name__
        raise FileError(
            f"cannot download {repository}: {reason}. For random weights, pass pretrained=False."
        ) from error
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise FileError(f"the download of {repository} is damaged: {error}. Delete '{path}' and try again.") from error
    weights = {}
    for key, value in stored.items():
        layer, _, role = key.rpartition(".")
        if value.ndim == 2:
            value = value.T
        elif value.ndim == 4 and layout == "channels_last":
            value = value.transpose(2, 3, 1, 0)
        if role in ROLES:
            weights[f"{layer}/{'scale' if role == 'weight' and value.ndim == 1 else ROLES[role]}"] = value
    return weights
