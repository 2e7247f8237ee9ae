"""ONNX Runtime's CPU provider."""

from jgraph.targets.kernels import DYNAMIC, Kernel, Signature
from jgraph.targets.target import Target, WeightConstraint

_CODES = (Signature("uint8"), Signature("int8"))
# The export widens narrower weights to the 8 bits that the kernels take.
_WEIGHTS = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
_LAYERS = tuple(Signature(activations, _WEIGHTS) for activations in ("uint8", "int8", DYNAMIC))

ONNXRUNTIME = Target(
    name="onnxruntime",
    kernels={
        "Conv": Kernel(_LAYERS),
        "Gemm": Kernel(_LAYERS, float_output=True),
        "MatMul": Kernel(_LAYERS, float_output=True),
        "Add": Kernel(_CODES),
        "Mul": Kernel(_CODES),
        "Concat": Kernel(_CODES),
        "AveragePool": Kernel(_CODES),
        "GlobalAveragePool": Kernel(_CODES),
        "Sigmoid": Kernel(_CODES),
        "LeakyRelu": Kernel(_CODES),
        "Softmax": Kernel(_CODES, avoid="8 bits would lose its small outputs"),
        "Silu": Kernel(_CODES, composite=True),
        "HardSwish": Kernel(_CODES, composite=True),
    },
    movers=("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    # Without VNNI, x86 adds pairs of uint8 × int8 products in int16, which 2 × 255 × 64 just fits.
    weights=WeightConstraint(pair_bits=7, one_zero_point=True),
)
