"""The demo's model: a small Flax CNN, trained on scikit-learn's 8 × 8 digits."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import jgraph as jg
from jgraph.errors import require
from jgraph.progress import track

STEPS = 200
BATCH_SIZE = 32
CALIBRATION_SAMPLES = 256
TEST_SAMPLES = 500


class DigitsNet(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        # With fewer channels, a runtime spends its time on calls, and integers gain nothing.
        x = nn.relu(nn.Conv(64, (3, 3), name="conv1")(image))
        x = nn.relu(nn.Conv(64, (3, 3), name="conv2")(x))
        x = nn.relu(nn.Conv(128, (3, 3), strides=2, name="conv3")(x))
        x = nn.relu(nn.Dense(128, name="hidden")(x.reshape(x.shape[0], -1)))
        return nn.Dense(10, name="logits")(x)


def write_example(folder: Path) -> tuple[Path, Path, Path]:
    """Trains the model, and writes it in float, some training images, and labelled images that it never saw."""
    digits = require("sklearn.datasets", "The demo", "scikit-learn").load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = digits.images[order, ..., None].astype(np.float32) / 16
    labels = digits.target[order]
    weights = _train(images[TEST_SAMPLES:], labels[TEST_SAMPLES:])
    graph = jg.trace(DigitsNet(), images[:2], params=weights)
    paths = folder / "digits.onnx", folder / "train.npy", folder / "test.npz"
    jg.save(graph, paths[0])
    np.save(paths[1], images[-CALIBRATION_SAMPLES:])
    np.savez(paths[2], images[:TEST_SAMPLES], labels[:TEST_SAMPLES])
    return paths


def _train(images: np.ndarray, labels: np.ndarray) -> Any:
    model = DigitsNet()
    weights = jax.jit(model.init)(jax.random.key(0), images[:1])
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss(weights: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, x), y).mean()

    @jax.jit
    def step(weights: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, x, y), state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for rows in track(np.random.default_rng(1).integers(len(images), size=(STEPS, BATCH_SIZE)), "Training"):
        weights, state = step(weights, state, images[rows], labels[rows])
    return weights
