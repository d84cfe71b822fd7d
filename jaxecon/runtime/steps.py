"""Take a traced program apart into its steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

# The names that our loops give their tests. Both kinds stop on any input.
BOUNDED_LOOP, RARE_LOOP = "jaxecon.bounded_loop", "jaxecon.rare_loop"
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def variables(atoms: Sequence[Any]) -> list[Any]:
    """Leave out the literals."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def read(known: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    """Return the values of variables and literals."""
    return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]


def every_step(step: Any) -> Iterator[Any]:
    """Yield a step and all those within it."""
    yield step
    for part in core.jaxprs_in_params(step.params):
        for inner in part.eqns:
            yield from every_step(inner)


def substituted(jaxpr: Any, substitute: Callable[[Any], Callable[..., Any] | None]) -> Any:
    """Replace each step, however deep, for which `substitute` gives a function of the step's inputs."""

    def inside(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return substituted(value, substitute)
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=substituted(value.jaxpr, substitute))
        if isinstance(value, tuple) and any(isinstance(part, (core.Jaxpr, core.ClosedJaxpr)) for part in value):
            return getattr(value, "_make", tuple)(map(inside, value))
        return value

    def replaced(step: Any) -> Any:
        if (function := substitute(step)) is None:
            return step.replace(params={name: inside(value) for name, value in step.params.items()})
        (call,) = jax.make_jaxpr(jax.jit(function))(*(example(atom) for atom in step.invars)).eqns
        return call.replace(invars=step.invars, outvars=step.outvars)

    return jaxpr.replace(eqns=list(map(replaced, jaxpr.eqns)))


def example(atom: Any) -> jax.ShapeDtypeStruct:
    """Return a stand-in for a variable, to trace with."""
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype, weak_type=atom.aval.weak_type)


def called_by(step: Any) -> Any:
    """Return the program that a step merely calls, or None."""
    return step.params[_CALLS[step.primitive.name]] if step.primitive.name in _CALLS else None


def kind_of_loop(step: Any) -> str | None:
    """Return the name that one of our loops gave its test, "" for another's loop, and None for any other step."""
    if step.primitive.name != "while":
        return None
    marks = (inner.params["name"] for inner in step.params["cond_jaxpr"].jaxpr.eqns if inner.primitive.name == "name")
    return next((mark for mark in marks if mark in (BOUNDED_LOOP, RARE_LOOP)), "")


def pruned(jaxpr: Any) -> Any:
    """Drop the steps that no result depends on."""
    needed, kept = set(variables(jaxpr.outvars)), []
    for step in reversed(jaxpr.eqns):
        if step.effects or needed.intersection(step.outvars):
            kept.append(step)
            needed.update(variables(step.invars))
    return jaxpr.replace(eqns=kept[::-1])


def excerpt(jaxpr: Any, steps: Sequence[Any]) -> Any:
    """Return consecutive steps as a program, from what they read to what the rest of `jaxpr` reads of them."""
    own, made = set(map(id, steps)), dict.fromkeys(variable for step in steps for variable in step.outvars)
    others = (step.invars for step in jaxpr.eqns if id(step) not in own)
    wanted = {variable for atoms in (jaxpr.outvars, *others) for variable in variables(atoms)}
    inputs = dict.fromkeys(variable for step in steps for variable in variables(step.invars) if variable not in made)
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    return core.Jaxpr([], list(inputs), [v for v in made if v in wanted], list(steps), jaxpr.effects, debug_info)


def alone(step: Any) -> Any:
    """Return one step as a program of all its inputs, literals included."""
    inputs = [core.Var(atom.aval) for atom in step.invars]
    outputs = [core.Var(variable.aval) for variable in step.outvars]
    debug_info = core.DebugInfo("jaxecon", step.primitive.name, None, None)
    return core.Jaxpr([], inputs, outputs, [step.replace(invars=inputs, outvars=outputs)], step.effects, debug_info)
