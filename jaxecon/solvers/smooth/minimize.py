"""One entry to the solvers for smooth objectives."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxecon.errors import InputError, choose, whole_number
from jaxecon.numerics.factorizations import inverse_root
from jaxecon.numerics.linalg import mask_to_identity, masked_inverse
from jaxecon.runtime.compiling import compiled
from jaxecon.runtime.derivatives import with_tangents_of
from jaxecon.runtime.precision import tolerance
from jaxecon.solvers.driver import implicit
from jaxecon.solvers.smooth.lbfgs import lbfgs
from jaxecon.solvers.smooth.newton import Local, Mask, Minimum, newton

_MAX_ITER = {"newton": 200, "bhhh": 1000, "bfgs": 1000, "lm": 10_000}
_HANDOVER = 1e-5


class Objective(Protocol):
    """A smooth function of the coefficients, in the forms that the solvers ask for. It is a pytree of its data."""

    def value(self, theta: Array) -> Array: ...

    def first_order(self, theta: Array) -> tuple[Array, Array]:
        """Return the value and the gradient."""

    def newton(self, theta: Array) -> Local:
        """Return the quadratic model with the Hessian."""

    def outer_product(self, theta: Array) -> Local:
        """Return the quadratic model with the scores' outer product as its curvature."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    """Solver settings. Only a change of method compiles again."""

    method: str = dataclasses.field(metadata={"static": True})
    tol: Any
    max_iter: Any

    @staticmethod
    def checked(
        method: str,
        tol: float | None,
        max_iter: int | None,
        methods: tuple[str, ...] = ("newton", "bhhh", "bfgs"),
    ) -> "Options":
        choose("method", method, methods)
        if tol is not None and not (isinstance(tol, (int, float)) and 0 < tol < 1):
            raise InputError(f"tol must be a number between 0 and 1, not {tol!r}.")
        limit = _MAX_ITER[method] if max_iter is None else whole_number("max_iter", max_iter, 0)
        return Options(method, tolerance(1e-10) if tol is None else float(tol), min(limit, 2**31 - 1))


def minimize(
    objective: Objective,
    start: Array,
    free: Mask,
    options: Options,
    *,
    convex: bool,
    guarded: bool,
    active: Array | bool = True,
) -> Minimum:
    """Minimize by the chosen method.

    BHHH and BFGS hand over to Newton when they are close. The covariance needs its Hessian anyway,
    and all methods then pass the same test of convergence.
    """
    if options.method == "newton":
        return newton(
            objective.newton, start, free, options.tol, options.max_iter, convex=convex, guarded=guarded, active=active
        )
    rough = jnp.maximum(options.tol, tolerance(_HANDOVER))
    start, spent = _APPROACHES[options.method](objective, start, free, rough, options.max_iter, active)
    rest = Options("newton", options.tol, options.max_iter - spent)
    found = minimize(objective, start, free, rest, convex=convex, guarded=guarded, active=active)
    return found._replace(n_iter=found.n_iter + spent)


def _by_bhhh(
    objective: Objective, start: Array, free: Array, tol: Array, most: Array, active: Array
) -> tuple[Any, Any]:
    near = newton(objective.outer_product, start, free, tol, most, convex=True, guarded=True, active=active)
    return near.theta, near.n_iter


@compiled()
def _by_bfgs(
    objective: Objective, start: Array, free: Array, tol: Array, most: Array, active: Array
) -> tuple[Any, Any]:
    local = objective.outer_product(start)
    root = jnp.nan_to_num(inverse_root(mask_to_identity(local.hessian / local.scale, free))) * free
    run = lbfgs(lambda theta: objective.value(theta) / local.scale, start, root, tol, most, active)
    return run.state, run.n_iter


_APPROACHES: dict[str, Callable[..., tuple[Any, Any]]] = {"bhhh": _by_bhhh, "bfgs": _by_bfgs}


def attach_derivatives(
    objective: Callable[..., Objective], theta: Array, value: Array, hessian: Array, keep: Mask, *args: Any
) -> tuple[Array, Array, Array]:
    """Return the minimizer, value and inverse Hessian of `objective(*args)`, differentiable in `args`."""
    theta = implicit(lambda theta, *args: objective(*args).first_order(theta)[1], theta, keep, *args)
    value = with_tangents_of(value, lambda theta, *args: objective(*args).value(theta), theta, *args)
    hessian = with_tangents_of(hessian, lambda theta, *args: objective(*args).newton(theta).hessian, theta, *args)
    return theta, value, masked_inverse(hessian, keep)
