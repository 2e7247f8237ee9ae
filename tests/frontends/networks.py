"""A ResNet, a MobileNet and a transformer encoder in Linen, with data and weights for them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn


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
