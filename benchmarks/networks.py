"""ResNet-18 and MobileNetV2 for the peers that cannot read ONNX, with random weights and batch norm folded away.

Each architecture is written once, against layers that a framework supplies.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np


def resnet18(layers: Any, x: Any) -> Any:
    x = layers.max_pool(layers.conv(x, 64, 7, stride=2, activation="relu"))
    for stage, width in enumerate((64, 128, 256, 512)):
        for stride in (2 if stage else 1, 1):
            y = layers.conv(layers.conv(x, width, 3, stride=stride, activation="relu"), width, 3)
            x = layers.add(y, layers.conv(x, width, 1, stride=2) if stride == 2 else x, activation="relu")
    return layers.classify(x)


def mobilenetv2(layers: Any, x: Any) -> Any:
    x, width = layers.conv(x, 32, 3, stride=2, activation="relu6"), 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = width * expansion
            y = layers.conv(x, wide, 1, activation="relu6") if expansion > 1 else x
            y = layers.conv(y, wide, 3, stride=1 if block else stride, groups=wide, activation="relu6")
            y = layers.conv(y, outputs, 1)
            x, width = layers.add(x, y) if block else y, outputs
    return layers.classify(layers.conv(x, 1280, 1, activation="relu6"))


NETWORKS = {"resnet18": resnet18, "mobilenetv2_100": mobilenetv2}


def flax_model(name: str, images: np.ndarray, quantized: bool) -> tuple[Any, Any]:
    """A Linen module for NHWC images and its variables; if `quantized`, with Qwix's static int8 fake-quant."""
    import jax
    from flax import linen as nn

    class Layers:
        def conv(self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, activation: str = "") -> Any:
            y = nn.Conv(width, (size, size), stride, size // 2, feature_group_count=groups)(x)
            return getattr(jax.nn, activation)(y) if activation else y

        def add(self, a: Any, b: Any, activation: str = "") -> Any:
            return getattr(jax.nn, activation)(a + b) if activation else a + b

        def max_pool(self, x: Any) -> Any:
            return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

        def classify(self, x: Any) -> Any:
            return nn.Dense(1000)(x.mean((1, 2)))

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            return NETWORKS[name](Layers(), x)

    model = Network()
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), images[:1])
    variables = jax.tree.map(
        lambda spec: jax.device_put(random.normal(0, np.prod(spec.shape[:-1]) ** -0.5, spec.shape).astype(spec.dtype)),
        shapes,
    )
    if quantized:
        import qwix

        rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8", act_static_scale=True)
        model = qwix.quantize_model(model, qwix.OdmlQatProvider([rule]))
        variables |= jax.jit(lambda v, x: model.apply(v, x, mutable="quant_stats")[1])(variables, images[:1])
    return model, variables


def flax_network(name: str, x: np.ndarray, quantized: bool) -> Callable[[], Any]:
    """A jitted call of `flax_model` on NCHW images."""
    import jax

    images = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    model, variables = flax_model(name, images, quantized)
    run = jax.jit(model.apply)

    def call() -> Any:
        # Like the other contenders, it computes in float32 and not TF32 on a GPU.
        with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
            return np.asarray(run(variables, images))

    return call


def torch_network(name: str, x: np.ndarray, device: str) -> Callable[[], Any]:
    """An eager call with PyTorch's fake-quant after every layer. The weights are taken as already rounded."""
    import torch
    from torch.nn import functional

    torch.backends.cudnn.allow_tf32 = False
    weights: dict[int, tuple[Any, Any]] = {}

    class Layers:
        def __init__(self) -> None:
            self.numbers = itertools.count()

        def weights(self, *shape: int) -> tuple[Any, Any]:
            if (number := next(self.numbers)) not in weights:
                weight = torch.randn(shape, device=device) * float(np.prod(shape[1:])) ** -0.5
                weights[number] = weight, torch.zeros(shape[0], device=device)
            return weights[number]

        def finish(self, x: Any, activation: str = "") -> Any:
            # An activation is absorbed by the range, as it is in a quantized graph.
            return torch.fake_quantize_per_tensor_affine(x, 6 / 255, 0 if activation else 128, 0, 255)

        def conv(self, x: Any, width: int, size: int, stride: int = 1, groups: int = 1, activation: str = "") -> Any:
            weight, bias = self.weights(width, x.shape[1] // groups, size, size)
            return self.finish(functional.conv2d(x, weight, bias, stride, size // 2, groups=groups), activation)

        def add(self, a: Any, b: Any, activation: str = "") -> Any:
            return self.finish(a + b, activation)

        def max_pool(self, x: Any) -> Any:
            return functional.max_pool2d(x, 3, 2, 1)

        def classify(self, x: Any) -> Any:
            return functional.linear(self.finish(x.mean((2, 3))), *self.weights(1000, x.shape[1]))

    @torch.inference_mode()
    def call() -> Any:
        layers = Layers()
        return NETWORKS[name](layers, layers.finish(torch.from_numpy(x).to(device))).cpu().numpy()

    return call
