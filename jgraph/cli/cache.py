"""The folder in which JAX keeps compiled programs from one run of a command to the next."""

import os
from pathlib import Path

CACHE_BYTES = 2 * 10**9


def use_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user's environment says otherwise. Call it before importing JAX."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "jgraph"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_unfinished_entries(folder)
        except OSError:
            return  # A read-only home only costs time.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
    # JAX reads every entry to store one more, so the quantizer's many small segments must stay out.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.5")


def _remove_unfinished_entries(folder: Path) -> None:
    """JAX writes a program in place, and then a file with the time of its use.

    A full disk or a killed process can leave a program without that file, and perhaps cut short. JAX would then fail to
    store any other.
    """
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (folder / name).unlink(missing_ok=True)
