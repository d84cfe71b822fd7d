"""The working floating-point type."""

import functools
import math
import os

import jax
import numpy as np

from jaxecon.errors import warn


def enable_x64() -> None:
    """Turn on float64 for the process, unless the user has chosen through the environment."""
    if "JAX_ENABLE_X64" not in os.environ:
        jax.config.update("jax_enable_x64", True)


def real() -> np.dtype:
    """Return the type that everything is computed in."""
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if dtype != np.float64:
        _warn_of_float32()
    return dtype


@functools.cache
def _warn_of_float32() -> None:
    warn(["JAX's 64-bit mode is off, so jaxecon computes in float32 and results have about four digits."])


def epsilon() -> float:
    """Return the spacing of working numbers at one."""
    return float(np.finfo(real()).eps)


def tolerance(in_float64: float) -> float:
    """Return a threshold that takes the same share of the working digits as this one does in float64."""
    return in_float64 ** (math.log(epsilon()) / math.log(2.0**-52))
