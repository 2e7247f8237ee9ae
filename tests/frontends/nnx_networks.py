"""A ResNet, a MobileNet and a transformer encoder in NNX. Importing this skips a test if NNX cannot be."""

import jax
import jax.numpy as jnp
from flax import nnx

from tests.frontends.networks import randomized


class ResidualBlock(nnx.Module):
    def __init__(self, inputs, features, stride, rngs):
        self.conv1 = nnx.Conv(inputs, features, (3, 3), stride, use_bias=False, rngs=rngs)
        self.bn1 = nnx.BatchNorm(features, rngs=rngs)
        self.conv2 = nnx.Conv(features, features, (3, 3), use_bias=False, rngs=rngs)
        self.bn2 = nnx.BatchNorm(features, rngs=rngs)
        self.project = nnx.Conv(inputs, features, (1, 1), stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (self.project(x) if self.project else x))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.blocks = nnx.List([ResidualBlock(8, 8, 1, rngs), ResidualBlock(8, 16, 2, rngs)])
        self.head = nnx.Linear(16, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), "SAME")
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class MobileNet(nnx.Module):
    def __init__(self, rngs):
        def unit(inputs, features, kernel, activation, **options):
            conv = nnx.Conv(inputs, features, (kernel, kernel), use_bias=False, rngs=rngs, **options)
            return nnx.Sequential(conv, nnx.BatchNorm(features, rngs=rngs), *filter(None, [activation]))

        self.stem = unit(3, 8, 3, nnx.hard_swish, strides=2)
        self.expand = unit(8, 16, 1, nnx.relu6)
        self.depthwise = unit(16, 16, 3, nnx.relu6, feature_group_count=16)
        self.squeeze, self.excite = nnx.Linear(16, 4, rngs=rngs), nnx.Linear(4, 16, rngs=rngs)
        self.project = unit(16, 8, 1, None)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, 10, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        y = y * nnx.sigmoid(self.excite(nnx.silu(self.squeeze(y.mean((1, 2))))))[:, None, None]
        return self.head(self.dropout(jnp.mean(x + self.project(y), axis=(1, 2))))


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(50, 16, rngs=rngs)
        self.positions = nnx.Param(jax.random.normal(rngs(), (32, 16)) / 4)
        self.norm1, self.norm2 = nnx.LayerNorm(16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)
        self.head = nnx.Linear(16, 10, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        x = x + self.attention(self.norm1(x), mask=nnx.make_attention_mask(ids >= 0, ids > 0))
        x = x + self.down(nnx.gelu(self.up(self.norm2(x))))
        return self.head(x.mean(1))


def nnx_model(create, seed=0):
    """A module in inference mode. Its own initializers are never run, since compiling them is slow."""
    graphdef, keys, rest = nnx.split(nnx.eval_shape(lambda: create(nnx.Rngs(0))), nnx.RngState, ...)

    def fill(leaf):
        key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if key else jnp.zeros(leaf.shape, leaf.dtype)

    model = nnx.merge(graphdef, jax.tree.map(fill, keys), randomized(rest, seed))
    model.eval()
    return model


def run_nnx(model, *inputs):
    return nnx.jit(lambda model, *inputs: model(*inputs))(model, *inputs)
