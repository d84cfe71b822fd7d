"""The functions of one row that a frozen term is made of, on NumPy's arrays or on JAX's."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxecon.errors import InputError
from jaxecon.runtime.control import is_traced

SPECIAL = frozenset({"expit", "logit", "ndtr", "ndtri", "log_ndtr", "erf", "erfc", "erfinv", "gammaln", "xlogy"})
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
LOGICAL = COMPARISONS | {f"logical_{name}" for name in ("and", "or", "xor", "not")}
LOGICAL |= {"isnan", "isinf", "isfinite", "signbit"}
STEPS = LOGICAL | {"floor", "ceil", "rint", "trunc", "round", "sign", "floor_divide", "heaviside"}
SAWTOOTH = frozenset({"remainder", "fmod"})  # which have both slopes and steps


def operate(name: str, inputs: Sequence[Any], setting: Any = None) -> Any:
    """Apply an operation. Truth is 0 or 1, so that it adds as a number."""
    xp: Any = jnp if is_traced(inputs) else np
    with np.errstate(all="ignore"):
        if name == "where":
            return xp.where(inputs[0] != 0, *inputs[1:]).astype(float)
        if name == "round":
            return xp.round(inputs[0], setting)
        if name == "absolute" and xp is jnp:  # whose derivative at zero is then the mean of the two sides'
            return inputs[0] * xp.sign(inputs[0])
        if name == "bspline":
            return _bspline(xp, inputs[0], xp.asarray(inputs[1:], float), *setting)
        if name == "item":
            return inputs[0][setting]
        result = getattr(_special(xp) if name in SPECIAL else xp, name)(*inputs)
        return result.astype(float) if name in LOGICAL else result


def _special(xp: Any) -> Any:
    import jax.scipy.special
    import scipy.special

    return jax.scipy.special if xp is jnp else scipy.special


def _bspline(xp: Any, x: Any, knots: Any, degree: int, extrapolation: str) -> Any:
    """Return the `(functions, rows)` basis by de Boor's recursion. The first and last knots are the bounds."""
    low, high = knots[0], knots[-1]
    outside = (x < low) | (x > high)
    if extrapolation == "raise" and xp is np and outside.any():
        raise InputError(
            f"{x[outside.argmax()]:g} is beyond the spline's bounds, {low:g} and {high:g}. "
            "Widen them with lower_bound= and upper_bound=, or pass extrapolation='extend'"
        )
    x = xp.where(x < low, low, xp.where(x > high, high, x)) if extrapolation == "clip" else x
    # The end pieces go on outward. Where knots repeat, those are the first and last that have any width.
    begun, ended = (
        (knots[:-1, None] == low) | (x >= knots[:-1, None]),
        (knots[1:, None] < high) & (x >= knots[1:, None]),
    )
    pieces = (begun & ~ended & (knots[1:] > knots[:-1])[:, None]).astype(float)
    basis = xp.pad(pieces, ((degree, degree), (0, 0)))
    padded = xp.concatenate([xp.repeat(knots[:1], degree), knots, xp.repeat(knots[-1:], degree)])[:, None]
    for order in range(1, degree + 1):
        width = padded[order:] - padded[:-order]
        share = (x - padded[:-order]) * ((width > 0) / xp.where(width > 0, width, 1))
        basis = share[:-1] * basis[:-1] + (1 - share[1:]) * basis[1:]
    if extrapolation in ("clip", "extend") or (xp is np and not outside.any()):
        return basis
    return xp.where(outside, 0 if extrapolation == "zero" else xp.nan, basis)
