"""The demo's model: a small Flax CNN, trained on scikit-learn's 8 × 8 digits."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jgraph as jg
from jgraph.errors import require
from jgraph.progress import track

STEPS = 300
BATCH_SIZE = 64
TEST_SAMPLES = 500


class DigitsNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 32, 128, rngs=rngs)
        self.logits = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, image: jax.Array) -> jax.Array:
        x = nnx.relu(self.conv2(nnx.relu(self.conv1(image))))
        return self.logits(nnx.relu(self.hidden(x.reshape(x.shape[0], -1))))


def write_example(folder: Path) -> tuple[Path, Path, Path]:
    """Trains the model, and writes it in float, its training images, and labelled images that it never saw."""
    digits = require("sklearn.datasets", "The demo", "scikit-learn").load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, ..., None].astype(np.float32) / 16, digits.target[order]
    graph = jg.trace(_train(images[TEST_SAMPLES:], labels[TEST_SAMPLES:]), images[:2])
    paths = folder / "digits.onnx", folder / "train.npy", folder / "test.npz"
    jg.save(graph, paths[0])
    np.save(paths[1], images[TEST_SAMPLES:])
    np.savez(paths[2], images[:TEST_SAMPLES], labels[:TEST_SAMPLES])
    return paths


def _train(images: np.ndarray, labels: np.ndarray) -> DigitsNet:
    structure, weights = nnx.split(DigitsNet(nnx.Rngs(0)))
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))

    def loss(weights: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(structure, weights)(x), y).mean()

    @jax.jit
    def step(weights: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, x, y), state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for rows in track(np.random.default_rng(1).integers(len(images), size=(STEPS, BATCH_SIZE)), "Training"):
        weights, state = step(weights, state, images[rows], labels[rows])
    return nnx.merge(structure, weights)
