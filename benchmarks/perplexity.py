"""How much WikiText-2 perplexity the `w4` recipe adds to distilgpt2, beside nearest rounding at the same block size.

python -m benchmarks.perplexity
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

import jgraph as jg
from benchmarks.common import model_path, session
from benchmarks.quantizers import Inputs, in_batches
from benchmarks.text import wikitext

CALIBRATION_PASSAGES, SCORED_PASSAGES = 128, 64
# The scored passages come from other articles than the calibration ones.
FIRST_SCORED = 1000


def perplexity(model: Path, inputs: Inputs) -> float:
    runner, losses = session(model), []
    for batch in in_batches(inputs, 4):
        logits, following = runner.run(None, batch)[0][:, :-1], batch["input_ids"][:, 1:, None]
        losses.append(logsumexp(logits, -1) - np.take_along_axis(logits, following, -1)[..., 0])
    return float(np.exp(np.mean(np.concatenate(losses))))


def main() -> None:
    graph, scored = jg.load(model_path("distilgpt2")), wikitext(FIRST_SCORED, SCORED_PASSAGES)
    exact = perplexity(model_path("distilgpt2"), scored)
    print(f"float: {exact:.2f}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in (("nearest", None), ("w4", wikitext(0, CALIBRATION_PASSAGES))):
            file, start = Path(scratch) / "w4.onnx", time.perf_counter()
            jg.save(jg.quantize(graph, data, "w4"), file)
            seconds, found = time.perf_counter() - start, perplexity(file, scored)
            size = file.stat().st_size / 1e6
            print(f"{name}: {found:.2f} (+{found - exact:.2f}), {size:.1f} MB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
