"""Image classifiers. Their layers bear timm's names, so that its weights fit."""

from jgraph.frontends import Stream, SubStream
from jgraph.layers import (
    Add,
    BatchNorm,
    Conv,
    Dense,
    Flatten,
    GlobalAveragePool,
    HardSigmoid,
    HardSwish,
    Layer,
    MaxPool,
    Mul,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
)

CLASSES = 1000
# A squeeze-and-excitation block's narrow width, its inner activation and its gate.
Excitation = tuple[int, type[Layer], type[Layer]]

# For each stage: expansion ratio, features, blocks, first stride, kernel size.
MOBILENET_V2 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
]
EFFICIENTNET_B0 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
]
# For each stage: first stride, kernel size, features, activation, and each block's expanded and squeezed widths.
MOBILENET_V3_LARGE = [
    (1, 3, 16, Relu, [(16, 0)]),
    (2, 3, 24, Relu, [(64, 0), (72, 0)]),
    (2, 5, 40, Relu, [(72, 24), (120, 32), (120, 32)]),
    (2, 3, 80, HardSwish, [(240, 0), (200, 0), (184, 0), (184, 0)]),
    (1, 3, 112, HardSwish, [(480, 120), (672, 168)]),
    (2, 5, 160, HardSwish, [(672, 168), (960, 240), (960, 240)]),
]


def resnet18(stream: Stream) -> None:
    _resnet(stream, (2, 2, 2, 2), bottleneck=False)


def resnet50(stream: Stream) -> None:
    _resnet(stream, (3, 4, 6, 3), bottleneck=True)


def mobilenet_v2(stream: Stream) -> None:
    _inverted_residual_network(stream, MOBILENET_V2, Relu6, squeeze=False)


def efficientnet_b0(stream: Stream) -> None:
    _inverted_residual_network(stream, EFFICIENTNET_B0, Silu, squeeze=True)


def mobilenet_v3_large(stream: Stream) -> None:
    stream << _conv("conv_stem", "bn1", 16, 3, 2) << HardSwish(name="act1")
    for stage, (stride, kernel, features, activation, blocks) in enumerate(MOBILENET_V3_LARGE):
        for index, (wide, narrow) in enumerate(blocks):
            excitation = (narrow, Relu, HardSigmoid) if narrow else None
            name = f"blocks.{stage}.{index}"
            _inverted_residual(stream, name, wide, features, kernel, 1 if index else stride, activation, excitation)
    stream << _conv("blocks.6.0.conv", "blocks.6.0.bn1", 960, 1) << HardSwish(name="blocks.6.0.act1")
    stream << GlobalAveragePool(keepdims=True, name="global_pool")
    stream << Conv(1280, 1, name="conv_head") << HardSwish(name="act2")
    stream << Flatten() << Dense(CLASSES, name="classifier")


def _resnet(stream: Stream, depths: tuple[int, ...], bottleneck: bool) -> None:
    """He et al., 2016. A bottleneck strides in its 3×3 convolution."""
    stream << _conv("conv1", "bn1", 64, 7, 2) << Relu(name="act1") << MaxPool(3, 2, 1, name="maxpool")
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name = f"layer{stage + 1}.{index}"
            width = 64 * 2**stage
            stride = 2 if stage and not index else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else basic
            shortcut = SubStream(stream)
            features = convs[-1][0]
            if stride > 1 or stream.channels != features:
                shortcut << _conv(f"{name}.downsample.0", f"{name}.downsample.1", features, 1, stride)
            for number, sizes in enumerate(convs, 1):
                stream << _conv(f"{name}.conv{number}", f"{name}.bn{number}", *sizes)
                if number == len(convs):
                    stream << Add(shortcut, name=f"{name}.add")
                stream << Relu(name=f"{name}.act{number}")
    stream << GlobalAveragePool(name="global_pool") << Dense(CLASSES, name="fc")


def _inverted_residual_network(
    stream: Stream, stages: list[tuple[int, int, int, int, int]], activation: type[Layer], squeeze: bool
) -> None:
    """MobileNetV2 (Sandler et al., 2018), and with squeeze-and-excitation EfficientNet (Tan and Le, 2019)."""
    stream << _conv("conv_stem", "bn1", 32, 3, 2) << activation(name="act1")
    for stage, (ratio, features, depth, stride, kernel) in enumerate(stages):
        for index in range(depth):
            excitation = (stream.channels // 4, activation, Sigmoid) if squeeze else None
            name = f"blocks.{stage}.{index}"
            wide = stream.channels * ratio
            _inverted_residual(stream, name, wide, features, kernel, 1 if index else stride, activation, excitation)
    stream << _conv("conv_head", "bn2", 1280, 1) << activation(name="act2")
    stream << GlobalAveragePool(name="global_pool") << Dense(CLASSES, name="classifier")


def _inverted_residual(
    stream: Stream,
    name: str,
    wide: int,
    features: int,
    kernel: int,
    stride: int,
    activation: type[Layer],
    excitation: Excitation | None,
) -> None:
    """Expands to `wide` channels unless it has them, filters each, and projects to `features`."""
    shortcut = SubStream(stream)
    expands = wide != stream.channels
    # timm numbers a block's norms and activations from 1, whether or not it has the first of them.
    number = 2 if expands else 1
    if expands:
        stream << _conv(f"{name}.conv_pw", f"{name}.bn1", wide, 1) << activation(name=f"{name}.act1")
    stream << _conv(f"{name}.conv_dw", f"{name}.bn{number}", wide, kernel, stride, groups=wide)
    stream << activation(name=f"{name}.act{number}")
    if excitation:
        narrow, inner, last = excitation
        gate = SubStream(stream) << GlobalAveragePool(keepdims=True, name=f"{name}.se.pool")
        gate << Conv(narrow, 1, name=f"{name}.se.conv_reduce") << inner(name=f"{name}.se.act1")
        gate << Conv(wide, 1, name=f"{name}.se.conv_expand") << last(name=f"{name}.se.gate")
        stream << Mul(gate, name=f"{name}.se")
    stream << _conv(f"{name}.conv_pwl" if expands else f"{name}.conv_pw", f"{name}.bn{number + 1}", features, 1)
    if stride == 1 and shortcut.channels == features:
        stream << Add(shortcut, name=f"{name}.add")


def _conv(name: str, norm: str, features: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Layer]:
    return [Conv(features, kernel, stride, kernel // 2, groups=groups, bias=False, name=name), BatchNorm(name=norm)]
