"""Everything that depends on JAX's version or on the CPU. No other module asks about either."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state, subjaxprs
from numpy._core._multiarray_umath import __cpu_features__

Options = dict[str, str | int | bool]

# Before 0.11, XLA removes optimization barriers before it fuses loops, and does not use VNNI for int8 products.
_BEFORE_JAX_0_11 = jax.__version_info__ < (0, 11)
# Before 0.12, XLA's arctangent gives wrong values in 512-bit vectors.
_HAS_WRONG_ARCTANGENT = jax.__version_info__ < (0, 12) and bool(__cpu_features__.get("AVX512F"))
# The option that lists the kinds of op that XLA hands to the YNNPACK library.
_YNNPACK_OPS = "xla_cpu_experimental_ynn_fusion_type"


def cpu_has(feature: str) -> bool:
    """Whether the CPU has a feature, by NumPy's name for it, such as "AVX512F" or "AVX512VNNI"."""
    return bool(__cpu_features__.get(feature))


def lacks_vnni() -> bool:
    """Whether this is an x86 CPU without AVX-512's instructions for products of 8-bit integers."""
    return cpu_has("SSE2") and not cpu_has("AVX512VNNI")


def has_slow_int8_products() -> bool:
    """Whether XLA multiplies int8 matrices hardly faster than float32 ones, as on x86 without AVX-512."""
    return cpu_has("AVX2") and not cpu_has("AVX512BW")


def fastest_code_type() -> str:
    """The dtype in which XLA multiplies 8-bit codes fastest on this CPU. Each of the three holds every code exactly."""
    if not cpu_has("AVX2") or (cpu_has("AVX512VNNI") and not _BEFORE_JAX_0_11):
        return "int8"
    return "bfloat16" if cpu_has("AVX512BF16") else "float32"


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or the like."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state != get_opaque_trace_state()


class _CompilerOptions(dict[str, Options]):
    """XLA's speed options by platform, without those that this version of XLA does not know.

    They are tried at first use, because compiling at import would start JAX before a script can configure it.
    """

    def __missing__(self, platform: str) -> Options:
        self[platform] = _accepted(_cpu_options()) if platform == "cpu" else {}
        return self[platform]


# Results must be right without these options, because a nested `jit` cannot take any.
COMPILER_OPTIONS = _CompilerOptions()


def is_miscompiled(jaxpr: Jaxpr) -> bool:
    """Whether XLA gets this program wrong with the speed options."""
    return _HAS_WRONG_ARCTANGENT and (
        any(eqn.primitive.name in ("atan", "atan2") for eqn in jaxpr.eqns) or any(map(is_miscompiled, subjaxprs(jaxpr)))
    )


def jit_with_options(function: Callable[..., Any], compiler_options: Options, **options: Any) -> Callable[..., Any]:
    """`jax.jit`, which leaves the compiler options out for a program that XLA would miscompile with them."""
    if not _HAS_WRONG_ARCTANGENT:
        return jax.jit(function, compiler_options=compiler_options, **options)
    plain = jax.jit(function, **options)

    @functools.partial(jax.jit, compiler_options=compiler_options, **options)
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        # This runs only while JAX traces, and `plain` keeps the trace for its call.
        if is_miscompiled(plain.trace(*args, **kwargs).jaxpr.jaxpr):
            raise _Miscompiled
        return plain(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(_Miscompiled):
            return checked(*args, **kwargs)
        return plain(*args, **kwargs)

    return call


class _Miscompiled(Exception):
    """Stops the tracing of a program that must be compiled without options."""


def float32_options(platform: str) -> Options:
    """Further options for a program whose matrix products are all float32.

    On x86 they go to Eigen, which shares one product among the cores better than YNNPACK does.
    Eigen is slow for every other dtype.
    """
    if platform != "cpu" or not cpu_has("AVX2"):
        return {}
    return _accepted({_YNNPACK_OPS: "LIBRARY_FUSION_TYPE_REDUCE"})


def quick_compiler_options() -> Options:
    """Further options for a CPU program that runs only a few times. They save a quarter of the time to compile it."""
    return _accepted({"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1})


def _cpu_options() -> Options:
    options: Options = {"xla_cpu_prefer_vector_width": 512}
    if cpu_has("AVX2"):
        # This leaves convolutions to Eigen. YNNPACK, XLA's default library, is slower on all but wide images.
        options[_YNNPACK_OPS] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    if _BEFORE_JAX_0_11:
        # The first pass removes the barriers that stop XLA from recomputing a tensor for each of its readers.
        # The second compiles a tiny loop as one kernel, and fails on a loop that still holds a barrier.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options


def _accepted(options: Options) -> Options:
    return {name: value for name, value in options.items() if _cpu_compiler_accepts(name, value)}


@functools.cache
def _cpu_compiler_accepts(name: str, value: str | int | bool) -> bool:
    """Whether XLA compiles with this option. One that it does not know is an error."""
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda x: x, compiler_options={name: value}).lower(np.int32(0)).compile()
        except jax.errors.JaxRuntimeError:
            return False
    return True
