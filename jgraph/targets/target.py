"""What the quantizer and the integer mode need to know of a runtime."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """An integer kernel, which replaces an op whose inputs all come from Dequantize.

    Attributes:
        weighted: Input 1 is a constant weight, and input 2 an int32 bias.
        float_output: It also runs when no Quantize follows.
        dynamic: It also runs on an input that is quantized at run time, and then gives floats.
    """

    weighted: bool = False
    float_output: bool = False
    dynamic: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    """A deployment runtime's rules.

    Attributes:
        kernels: The integer kernels, by op name.
        code_types: The activation types that the kernels take.
        weight_pair_bits: Its kernels saturate unless the mean of the int8 weights of input channels 2i and 2i + 1 fits
            in this many bits. Depthwise convolutions are exempt.
        one_weight_zero_point: All channels of a weight must have the same zero point.
        movers: The ops that a kernel may have between itself and its Dequantize or Quantize.
        bias_tolerance: How far a bias's scale may be from the product of the other two, as a share of it.
    """

    name: str
    kernels: Mapping[str, Kernel]
    code_types: tuple[str, ...]
    weight_pair_bits: int
    one_weight_zero_point: bool
    movers: tuple[str, ...] = ()
    bias_tolerance: float = 0.0
