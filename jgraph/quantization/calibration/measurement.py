from jgraph.quantization.calibration.moments import rounding_error

__all__ = ["rounding_error"]
