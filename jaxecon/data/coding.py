"""What turns variables into the columns of a design, for a formula or for a matrix."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol, Self

from jaxecon.data.formulas.expression import Influence, Lookup
from jaxecon.data.values import Values


class Coding(Protocol):
    """It holds no data, and is equal to any other that codes the same. `learned` are the fit's traced statistics."""

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def terms(self) -> tuple[str, ...]:
        """The term that each column belongs to."""

    @property
    def variables(self) -> tuple[str, ...]: ...

    @property
    def intercept(self) -> bool: ...

    def design(self, new: Any, learned: Sequence[Any] = ()) -> Any:
        """Return the `(k, n)` design of new data."""

    def select(self, positions: Sequence[int]) -> Self:
        """Return the coding of some of the columns."""

    def position(self, name: str) -> int | None:
        """Return the column that is this variable itself, if there is one."""

    def is_plain(self, name: str) -> bool:
        """Say whether a variable enters only as a column of its own."""

    def levels(self, name: str) -> list[Any] | None:
        """Return a factor's levels, its base first."""

    def conform(self, name: str, values: Values) -> Values:
        """Give new values of a variable the type that it had."""

    def values(
        self, variable: Lookup, learned: Sequence[Any], changed: Collection[str] | None = None
    ) -> dict[int, Any]:
        """Return by position the columns that depend on the `changed` variables, or all."""

    def slopes(self, name: str, variable: Lookup, learned: Sequence[Any]) -> dict[int, Any]:
        """Return by position the columns' derivatives in a variable."""

    def influence(self, name: str) -> Influence:
        """Say how a variable enters."""
