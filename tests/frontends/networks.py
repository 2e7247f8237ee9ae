"""A ResNet, a MobileNet and a transformer encoder, each in NNX and in Linen."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx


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


class LinenResNet(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, train=False):
        def unit(x, features, kernel, stride=1):
            x = nn.Conv(features, (kernel, kernel), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=not train, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(unit(x, 8, 7, 2)), (3, 3), (2, 2), "SAME")
        x = nn.relu(unit(nn.relu(unit(nn.relu(unit(x, 4, 1)), 4, 3, 2)), 16, 1) + unit(x, 16, 1, 2))
        return nn.Dense(10, dtype=self.dtype)(jnp.mean(x, (1, 2)))


class LinenMobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), 2, "VALID")(jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))))
        for features in (8, 16):
            x = nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1], use_bias=False)(x)
            x = jnp.clip(nn.BatchNorm(use_running_average=True, use_scale=False)(x), 0, 6)
            x = nn.relu6(nn.BatchNorm(use_running_average=True)(nn.Conv(features, (1, 1))(x)))
        x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape((x.shape[0], -1)))


class LinenLayer(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, _):
        x = nn.LayerNorm(dtype=self.dtype)(x + nn.MultiHeadDotProductAttention(2, dtype=self.dtype)(x))
        y = nn.Dense(16, dtype=self.dtype)(nn.gelu(nn.Dense(32, dtype=self.dtype)(x)))
        return nn.LayerNorm(dtype=self.dtype)(x + nn.Dropout(0.1, deterministic=True)(y)), None


class LinenEncoder(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(50, 16, dtype=self.dtype)(ids)
        x = jnp.concatenate(
            [jnp.tile(self.param("cls", nn.initializers.ones, (1, 1, 16), self.dtype), (x.shape[0], 1, 1)), x], 1
        )
        layers = nn.scan(nn.remat(LinenLayer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(10, dtype=self.dtype)(layers(self.dtype, name="layers")(x, None)[0][:, 0])


def images(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 16, 16, 3), np.float32)


def tokens(count, seed=0, length=12):
    return np.random.default_rng(seed).integers(0, 50, (count, length))


def randomized(shapes, seed=0):
    """Weights with no zeros or ones among them, which would hide a term that is dropped."""
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        if "var" in name or "scale" in name:
            return jnp.asarray(random.uniform(0.5, 1.5, leaf.shape), leaf.dtype)
        return jnp.asarray(random.normal(0, 0.25, leaf.shape), leaf.dtype)

    return jax.tree.map_with_path(draw, shapes)


def linen_variables(module, *examples, seed=0):
    return randomized(jax.eval_shape(module.init, jax.random.key(0), *examples), seed)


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
