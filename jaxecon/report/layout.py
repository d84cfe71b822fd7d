"""Lay a summary out as text and as HTML."""

import html
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MAX_ROWS = 200
_MIN_WIDTH = 60


class Grid(NamedTuple):
    """A table of text, whose first column labels the rows."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class Facts(NamedTuple):
    """Labelled values, set two to a line where they fit."""

    pairs: Sequence[tuple[str, str]]


class Summary(str):
    """Text that shows itself without quotes, and as a table in a notebook."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def render(title: str, *blocks: Grid | Facts | str) -> Summary:
    """Return the blocks under a title. A string is a note."""
    blocks = tuple(block for block in blocks if (block if isinstance(block, str) else block[-1]))
    tables = [_grid_text(block) for block in blocks if isinstance(block, Grid)]
    width = max([_MIN_WIDTH, *(len(line) for table in tables for line in table)])
    lines = [_plain(title)]
    for block in blocks:
        if isinstance(block, Grid):
            heading, *body = tables.pop(0)
            lines += ["-" * width, heading, "-" * width, *body, "-" * width]
        else:
            lines += _facts_text(block, width) if isinstance(block, Facts) else textwrap.wrap(_plain(block), width)
    summary = Summary("\n".join(line.rstrip() for line in lines))
    # These classes keep a notebook from reading dollar signs in names as mathematics.
    body_html = "".join(map(_block_html, blocks))
    summary._html = f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(title)}</b></p>{body_html}</div>'
    return summary


def _plain(text: str) -> str:
    """Spell out control characters, which would break the layout or drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _grid_text(grid: Grid) -> list[str]:
    cells = [[_plain(cell) for cell in row] for row in (grid.headings, *grid.rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[0] += max(_MIN_WIDTH - sum(widths) - 2 * (len(widths) - 1), 0)
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]


def _facts_text(facts: Facts, width: int) -> list[str]:
    half = (width - 4) // 2
    pairs = [(_plain(label), _plain(value)) for label, value in facts.pairs]
    short = [label + value.rjust(half - len(label)) for label, value in pairs if len(label) + len(value) + 2 <= half]
    long = [f"{label}: {value}" for label, value in pairs if len(label) + len(value) + 2 > half]
    return [(" " * (width - 2 * half)).join(short[i : i + 2]) for i in range(0, len(short), 2)] + long


def _block_html(block: Grid | Facts | str) -> str:
    def row(cells: Sequence[str], tag: str = "td") -> str:
        sides = ["left", *["right"] * (len(cells) - 1)]
        tagged = (
            f'<{tag} style="text-align:{side}">{html.escape(c)}</{tag}>' for side, c in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(tagged)}</tr>"

    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"
    if isinstance(block, Facts):
        return f"<table>{''.join(map(row, block.pairs))}</table>"
    return f"<table><thead>{row(block.headings, 'th')}</thead><tbody>{''.join(map(row, block.rows))}</tbody></table>"


def numbers(values: Iterable[Any], digits: int = 5) -> list[str]:
    """Format a column with one number of decimals, and in scientific notation what would not show at that."""
    column = [float(value) for value in values]
    sizes = [abs(value) for value in column if 1e-4 <= abs(value) < 1e8]
    decimals = min(max(digits - 1 - math.floor(math.log10(min(sizes, default=1))), 0), 6)

    def cell(value: float) -> str:
        if math.isnan(value):
            return "NaN"
        return f"{value + 0:.{decimals}f}" if value == 0 or 1e-4 <= abs(value) < 1e8 else f"{value:.3e}"

    return list(map(cell, column))


def number(value: Any, decimals: int = 4) -> str:
    """Format a statistic to so many decimals, or in scientific notation if it is very large or small."""
    value = float(value)
    if math.isnan(value):
        return "NaN"
    return f"{value + 0:.{decimals}f}" if value == 0 or 10.0**-decimals <= abs(value) < 1e9 else f"{value:.3e}"


def probability(value: Any) -> str:
    """Format a p-value."""
    return "<0.0001" if float(value) < 1e-4 else number(value)


def count(value: Any) -> str:
    """Format a count, which weights may make fractional."""
    return f"{float(value):,.0f}" if float(value).is_integer() else f"{float(value):,.2f}"
