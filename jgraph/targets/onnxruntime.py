"""ONNX Runtime's CPU provider."""

from dataclasses import replace

from jgraph.targets.target import Kernel, Target

ONNXRUNTIME = Target(
    name="onnxruntime",
    kernels={
        "Conv": Kernel(weighted=True, dynamic=True),
        "Gemm": Kernel(weighted=True, float_output=True, dynamic=True),
        "MatMul": Kernel(weighted=True, float_output=True, dynamic=True),
        "Add": Kernel(),
        "Mul": Kernel(),
        "Concat": Kernel(),
        "AveragePool": Kernel(),
        "GlobalAveragePool": Kernel(),
        "Sigmoid": Kernel(),
        "LeakyRelu": Kernel(),
        "Softmax": Kernel(),
    },
    code_types=("uint8", "int8"),
    # Without VNNI, x86 adds pairs of uint8 × int8 products in int16, which 2 × 255 × 64 just fits.
    weight_pair_bits=7,
    one_weight_zero_point=True,
    movers=("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    bias_tolerance=0.01,
)

ONNXRUNTIME_VNNI = replace(ONNXRUNTIME, name="onnxruntime-vnni", weight_pair_bits=8)
