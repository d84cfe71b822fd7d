"""Parse a formula into terms and factors. formulaic does the parsing, on text without quoted names."""

import ast
import functools
import keyword
import re
import symtable
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.parser import DefaultFormulaParser

from jaxecon.errors import InputError

_STRING_OR_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)_")


def _alias(name: str) -> str:
    """Return an identifier that stands for a name. formulaic's own can confuse names that differ in punctuation."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_quoted_{name.encode().hex()}_"


def name_of(identifier: str) -> str:
    """Return the name that an identifier stands for."""
    return bytes.fromhex(found[1]).decode() if (found := _ALIAS.fullmatch(identifier)) else identifier


def as_written(code: str) -> str:
    """Return code with its quoted names back, or the bare name if it is no more than that."""
    return name_of(code) if _ALIAS.fullmatch(code) else _ALIAS.sub(lambda found: f"`{name_of(found[0])}`", code)


def _without_quotes(text: str) -> str:
    return _STRING_OR_QUOTED.sub(lambda found: found[1] or _alias(found[2]), text)


class _Lookups(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str() as name)]):
                return ast.Name(_alias(name), ast.Load())
        return self.generic_visit(node)


@functools.lru_cache(maxsize=4096)
def syntax_of(code: str, is_name: bool = False) -> ast.expr:
    """Return the tree of a factor's code, in which every column is a plain name."""
    if is_name:
        return ast.Name(_alias(name_of(code)), ast.Load())
    try:
        return _Lookups().visit(ast.parse(_without_quotes(code).strip(), mode="eval").body)
    except SyntaxError as error:
        raise InputError(f"{as_written(code)} cannot be read: {error.msg}.") from error


@functools.lru_cache(maxsize=4096)
def free_names(node: ast.expr) -> tuple[str, ...]:
    """Return the identifiers that an expression takes from outside itself."""

    def globals_in(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
        for child in table.get_children():
            yield from globals_in(child)

    if isinstance(node, ast.Name):
        return (node.id,)
    return tuple(dict.fromkeys(globals_in(symtable.symtable(ast.unparse(node), "<formula>", "eval"))))


class Side(NamedTuple):
    """One side of a formula."""

    terms: tuple[Any, ...]  # formulaic's
    factors: dict[str, ast.expr]  # by their code, leaving out numbers

    @staticmethod
    def of(formula: Any) -> "Side":
        found = {factor.expr: factor.eval_method.value for term in formula for factor in term.factors}
        return Side(
            tuple(formula), {code: syntax_of(code, how == "lookup") for code, how in found.items() if how != "literal"}
        )


def parse_formula(text: str, available: Sequence[Any], intercept: bool) -> tuple[Side, Side]:
    """Return the outcome's side and the regressors'. `available` are the columns that `.` may stand for."""
    names = tuple(name for name in available if isinstance(name, str)) if "." in text else ()
    return _parse_formula(text, names, intercept)


@functools.lru_cache(maxsize=256)
def _parse_formula(text: str, available: tuple[str, ...], intercept: bool) -> tuple[Side, Side]:
    def parse(names: Sequence[str]) -> Any:
        return _parse(text, text if intercept else f"{text} - 1", names)

    formula = parse(available)
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", None)
    if not isinstance(left, SimpleFormula) or len(left) != 1 or len(left[0].factors) != 1 or not Side.of(left).factors:
        raise InputError(f"The formula {text!r} needs one outcome to the left of '~'. Wrap arithmetic in I().")
    if not isinstance(right, SimpleFormula):
        raise InputError(f"The formula {text!r} has parts split by '|'. Write fixed effects as + C(name).")
    outcome = Side.of(left)
    explained = {name_of(name) for node in outcome.factors.values() for name in free_names(node)}
    if explained.intersection(available):  # formulaic misses those inside some calls
        right = parse([name for name in available if name not in explained]).rhs
    return outcome, Side.of(right)


def parse_regressors(text: str, available: Sequence[Any]) -> Side:
    """Parse a right-hand side alone."""
    formula = _parse(text, text.lstrip("~ "), [name for name in available if isinstance(name, str)])
    if not isinstance(formula, SimpleFormula):
        raise InputError(f"{text!r} must be a right-hand side only, such as 'x + z'.")
    return Side.of(formula)


def _parse(shown: str, text: str, available: Sequence[str]) -> Any:
    code = _without_quotes(text)
    context = {"__formulaic_variables_available__": tuple(map(_alias, available))}
    try:
        formula, tree = Formula(code, _context=context), DefaultFormulaParser().get_ast(code, context=dict(context))
    except Exception as error:
        reason = as_written(str(error).splitlines()[0].rstrip("."))
        raise InputError(f"The formula {shown!r} cannot be read: {reason}. Python code goes inside I().") from error
    _refuse_false_powers(tree)
    return formula


def _refuse_false_powers(tree: Any) -> None:
    """Refuse `x**2` and `x*x`, which in a formula's algebra are just `x`."""
    pending = [tree]
    while pending:
        node = pending.pop()
        pending += (parts := getattr(node, "args", []))
        tokens = [getattr(part, "token", None) for part in parts]
        if len(parts) == 2 and tokens[0] is not None:
            symbol = node.operator.symbol
            if symbol in ("**", "^") or (symbol in ("*", ":") and tokens[0] == tokens[1]):
                base, power = as_written(tokens[0]), tokens[1] if symbol in ("**", "^") else 2
                raise InputError(
                    f"In a formula, {base}{symbol}{as_written(str(tokens[1]))} crosses {base} with itself and is just "
                    f"{base}. For a power, write I({base}**{power})."
                )
