"""Quantization-aware training, beside Qwix.

python -m benchmarks.training digits|step|w4a4|finetune
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
import qwix
from flax import linen as nn
from qwix._src.core import dot_general
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jgraph as jg
from benchmarks.common import alternate, model_path, photos, session
from benchmarks.networks import flax_model
from jgraph.formats.onnx import to_model

SEEDS = range(5)
DIGIT_STEPS = 1500
BATCH = 16


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        for width in (128, 64):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


def training_step(apply: Callable[[Any, Any], Any], optimizer: optax.GradientTransformation) -> Any:
    """The step that a user would write, the same for both libraries."""

    def loss(params: Any, x: Any, labels: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), labels).mean()

    @jax.jit
    def step(params: Any, state: Any, x: Any, labels: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, x, labels), state)
        return optax.apply_updates(params, updates), state

    return step


def exported(graph: jg.Graph, x: np.ndarray) -> np.ndarray:
    """The outputs of the graph's file in ONNX Runtime."""
    runtime = session(to_model(graph).SerializeToString())
    pieces = np.array_split(x, -(-len(x) // 64))
    return np.concatenate([runtime.run(None, {graph.inputs[0]: piece})[0] for piece in pieces])


def digits() -> None:
    """Top-1 of a perceptron that is trained from scratch, over several seeds."""
    data = load_digits()
    x, test_x, labels, test_labels = train_test_split(np.float32(data.data / 16), data.target, random_state=0)
    optimizer = optax.adam(1e-3)

    def trained(step: Any, params: Any, seed: int) -> Any:
        state = optimizer.init(params)
        for rows in np.random.default_rng(seed).integers(len(x), size=(DIGIT_STEPS, 64)):
            params, state = step(params, state, x[rows], labels[rows])
        return params

    def flax_scores(module: nn.Module) -> list[float]:
        step = training_step(module.apply, optimizer)
        ends = [trained(step, Perceptron().init(jax.random.key(seed), x[:1]), seed) for seed in SEEDS]
        return [np.mean(jax.jit(module.apply)(params, test_x).argmax(1) == test_labels) for params in ends]

    print(f"float: {np.mean(flax_scores(Perceptron())):.1%}")
    for weights, activations in ((4, 4), (2, 8)):
        ours, same = [], []
        recipe = jg.Recipe("w8a8-fast", weights=f"int{weights}", activations=f"uint{activations}")
        for seed in SEEDS:
            graph = jg.trace(Perceptron(), x[:1], params=Perceptron().init(jax.random.key(seed), x[:1]))
            model = jg.trainable(jg.quantize(graph, x[:128], recipe))
            params = trained(training_step(model.apply, optimizer), model.params, seed)
            predicted = exported(model.to_graph(params), test_x).argmax(1)
            ours.append(np.mean(predicted == test_labels))
            same.append(np.mean(predicted == model.apply(params, test_x).argmax(1)))
        rule = qwix.QtRule(weight_qtype=f"int{weights}", act_qtype=f"int{activations}")
        # XLA cannot multiply int4 matrices on a CPU. Qwix's other path dequantizes first, and gives the same values.
        with mock.patch.object(dot_general, "_choose_dot_general_impl", return_value=dot_general._slow_dot_general):
            theirs = flax_scores(qwix.quantize_model(Perceptron(), qwix.QtProvider([rule])))
        print(
            f"W{weights}A{activations}: jgraph's file {np.mean(ours):.1%} (least {min(ours):.1%}), which predicts "
            f"{np.mean(same):.2%} as the loop did; Qwix {np.mean(theirs):.1%} (least {min(theirs):.1%})"
        )


def step() -> None:
    """The rate of a training step on MobileNetV2, at 8 bits."""
    x, labels = photos("calibration", BATCH)
    images, optimizer = np.ascontiguousarray(x.transpose(0, 2, 3, 1)), optax.adam(1e-4)
    module, variables = flax_model("mobilenetv2_100", images, quantized=False)
    # The weights are random, so the outputs hardly vary and the check calls them ruined.
    with warnings.catch_warnings(action="ignore", category=jg.AccuracyWarning):
        ours = jg.trainable(jg.quantize(jg.trace(module, images[:1], params=variables), images, "w8a8-fast"))
    module, variables = flax_model("mobilenetv2_100", images, quantized=True)
    contenders = {
        "jgraph": (ours.apply, ours.params),
        "Qwix": (lambda params, x: module.apply(variables | {"params": params}, x), variables["params"]),
    }
    calls = {}
    for name, (apply, params) in contenders.items():
        call = functools.partial(training_step(apply, optimizer), params, optimizer.init(params), images, labels)
        calls[name] = lambda call=call: jax.block_until_ready(call())
        calls[name]()
    times = alternate(calls, rounds=2)
    rates = ", ".join(f"{name} {BATCH / seconds:.1f}" for name, seconds in times.items())
    print(f"samples/s: {rates}; ratio {times['Qwix'] / times['jgraph']:.1f}")


def tuned(model: str, recipe: jg.Recipe, steps: int, learning_rate: float) -> None:
    """Quantizes and fine-tunes on the calibration photos, and scores on the validation ones."""
    graph, x = jg.load(model_path(model)), photos("calibration")[0]
    start = time.perf_counter()
    before = jg.quantize(graph, x, recipe)
    print(f"quantized after {time.perf_counter() - start:.0f} s", flush=True)
    after = jg.finetune(before, x, reference=graph, steps=steps, learning_rate=learning_rate)
    print(f"fine-tuned after {time.perf_counter() - start:.0f} s. {after.report.steps[-1]}", flush=True)
    test_x, labels = photos("validation")
    exact = exported(graph, test_x)
    print(f"float: {np.mean(exact.argmax(1) == labels):.1%}")
    for name, logits in (("quantized", exported(before, test_x)), ("fine-tuned", exported(after, test_x))):
        sqnr = 10 * np.log10(np.sum(exact**2) / np.sum((exact - logits) ** 2))
        print(f"{name}: {np.mean(logits.argmax(1) == labels):.1%}, {sqnr:.1f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["digits", "step", "w4a4", "finetune"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--learning-rate", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.part in ("digits", "step"):
        return digits() if arguments.part == "digits" else step()
    if arguments.part == "finetune":
        return tuned("mobilenetv2_100", jg.Recipe("w4a8", rounding="nearest"), arguments.steps, arguments.learning_rate)
    ends = [jg.Rule(layer, weights="int8", activations="uint8") for layer in ("/conv1/Conv", "/fc/Gemm")]
    recipe = jg.Recipe("w4a8", ends, activations="uint4", spare=0)
    tuned("resnet18", recipe, arguments.steps, arguments.learning_rate)


if __name__ == "__main__":
    main()
