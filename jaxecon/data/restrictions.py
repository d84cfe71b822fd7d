"""Linear restrictions `R b = r`, from text or from arrays."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxecon.data.table import by_name
from jaxecon.errors import InputError, listing
from jaxecon.runtime.control import is_traced, namespace


def read_restrictions(spec: Any, names: Sequence[str]) -> tuple[Any, Any]:
    """Return `R` and `r` for text such as `"a + 2*b = 1, c = d"`, a list of such texts, `(R, r)` or `R`."""
    if isinstance(spec, (list, tuple)) and spec and all(isinstance(part, str) for part in spec):
        spec = ", ".join(spec)
    R, r = _parse(spec, names) if isinstance(spec, str) else _from_arrays(spec, names)
    if not is_traced(R):
        _refuse_dependent(R, r)
    return R, r


def _from_arrays(spec: Any, names: Sequence[str]) -> tuple[Any, Any]:
    R, r = spec if isinstance(spec, tuple) and len(spec) == 2 and np.ndim(spec[0]) > 0 else (spec, 0.0)
    R, size = by_name(R, names, "R"), len(names)
    try:
        R, r = (namespace(part)[0].asarray(part, dtype=float) for part in (R, r))
    except (TypeError, ValueError) as error:
        raise InputError("Restrictions are text such as 'a + b = 1', or a pair (R, r) of numbers.") from error
    R = R[None] if R.ndim == 1 else R
    if R.ndim != 2 or R.shape[1] != size or len(R) == 0:
        raise InputError(f"R has shape {R.shape}, but needs a row for each restriction and {size} columns.")
    if r.ndim > 0 and r.size != len(R):
        raise InputError(f"r has {r.size} values, but R has {len(R)} rows.")
    if any(not is_traced(part) and not np.isfinite(part).all() for part in (R, r)):
        raise InputError("The restrictions hold NaN or infinity.")
    return R, r.ravel() + np.zeros(len(R))


def _refuse_dependent(R: np.ndarray, r: Any) -> None:
    def rank(matrix: np.ndarray) -> int:
        for axis in (0, 1):
            matrix = matrix / np.maximum(np.abs(matrix).max(axis, keepdims=True), np.finfo(float).tiny)
        return int(np.linalg.matrix_rank(matrix, tol=1e-12))

    if rank(R) == len(R):
        return
    last = next(count for count in range(1, len(R) + 1) if rank(R[:count]) < count)
    if not is_traced(r) and rank(np.column_stack([R, r])[:last]) == last:
        raise InputError(f"The restrictions are contradictory: number {last} cannot hold along with those before it.")
    raise InputError(f"The restrictions are rank-deficient: number {last} is redundant given those before it.")


def _parse(text: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    # Names such as "I(age ** 2)" or "f[T.a, b]" are not Python, so each is swapped for a placeholder first.
    quoted = "|".join(f"`{re.escape(name)}`" for name in names)
    bare = "|".join(_name_pattern(name) for name in sorted(names, key=len, reverse=True) if name.strip())
    pattern = rf"(?<![\w.])(?:{quoted}|`?(?:{bare})`?)(?![\w.\[(:])"
    coded = re.sub(pattern, lambda match: f" _b_{_position(match[0], names)} ", text)
    rows = []
    for equation in filter(str.strip, re.split(r"[,;\n]", coded)):
        first, *others = (_linear(side, text, names) for side in re.split("==?", equation))
        sides = [first, *others] if others else [first, np.zeros_like(first)]
        rows += [side - sides[-1] for side in sides[:-1]]
    if not rows:
        raise InputError("The restrictions are empty.")
    return np.array(rows)[:, :-1], -np.array(rows)[:, -1]


def _position(written: str, names: Sequence[str]) -> int:
    """Return the coefficient that some text names, refusing text that could mean something else."""
    if written.startswith("`") and written[1:-1] in names:
        return names.index(written[1:-1])
    name = written if written in names else written.strip("`")
    found = [name] if name in names else [own for own in names if re.fullmatch(_name_pattern(own), name)]
    parts = [part.strip() for part in re.split(r"[-+*/=,]", found[0])]
    # A name such as "2020" or "a-b" is also arithmetic.
    if len(found) > 1 or all(re.fullmatch(r"[\d.]*", part) or (part in names and len(parts) > 1) for part in parts):
        raise InputError(
            f"{written!r} in the restriction is ambiguous. For the coefficient, write `{found[0]}` with the backticks"
            + (", and for the number a form such as 1.0." if len(found) == 1 == len(parts) else ".")
        )
    return names.index(found[0])


def whole_terms(spec: Any, names: Sequence[str], terms: Sequence[str]) -> np.ndarray | None:
    """Mark the coefficients of the terms that `spec` lists, as in `"C(year), g:x"`. Return None for anything else."""
    parts = [spec] if isinstance(spec, str) else spec
    if not isinstance(parts, (list, tuple)) or not parts or not all(isinstance(part, str) for part in parts):
        return None

    def key(term: str) -> frozenset[str]:
        return frozenset(re.sub(r"[\s`]", "", term).replace('"', "'").split(":"))

    # A term is taken in every equation, unless it is given with an equation's prefix.
    keys = [{key(term), key(term.partition(": ")[2] or term)} for term in terms]
    wanted = [re.sub(r"=\s*0\s*$", "", own) for part in parts for own in re.split(r"[,;](?![^(]*\))", part)]
    found = [np.array([key(own) in known for known in keys]) for own in wanted]
    plain = all(own.strip() in names for own in wanted)
    return np.any(found, axis=0) if all(map(np.any, found)) and not plain else None


def _name_pattern(name: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", name)))


def _linear(side: str, text: str, names: Sequence[str]) -> np.ndarray:
    """Return an expression's multiple of each coefficient, followed by its constant."""
    size = len(names)

    def value(node: ast.AST) -> np.ndarray:
        match node:
            case ast.Constant(value=int() | float() as number):
                return np.append(np.zeros(size), number)
            case ast.Name(id=name) if re.fullmatch(r"_b_\d+", name) and int(name[3:]) < size:
                return 1.0 * (np.arange(size + 1) == int(name[3:]))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
                return value(node.operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(op=ast.Add() | ast.Sub() as sign):
                return value(node.left) + value(node.right) * (-1 if isinstance(sign, ast.Sub) else 1)
            case ast.BinOp():
                left, right = value(node.left), value(node.right)
                if isinstance(node.op, ast.Mult) and not (left[:-1].any() and right[:-1].any()):
                    return left * right[-1] if left[:-1].any() else left[-1] * right
                if isinstance(node.op, ast.Div) and not right[:-1].any() and right[-1] != 0:
                    return left / right[-1]
                raise InputError(f"{text!r} is not linear in the coefficients. je.wald also takes a function.")
        written = re.sub(r"_b_(\d+)", lambda match: names[int(match[1]) % size], ast.unparse(node))
        raise InputError(
            f"{written!r} in the restriction {text!r} is not a coefficient. They are {listing(names, 30)}."
        )

    try:
        return value(ast.parse(side.strip(), mode="eval").body)
    except SyntaxError as error:
        raise InputError(
            f"The restriction {text!r} cannot be read. The coefficients are {listing(names, 30)}."
        ) from error
