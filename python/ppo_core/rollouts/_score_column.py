"""A column of scores. Most graders give few distinct ones, and then a byte for each row says which it has."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._labels import Indices, Values


class Scores(NamedTuple):
    values: Values
    """One for each code or, without codes, for each row. Either way, these are the scores that occur."""
    codes: NDArray[np.uint8] | None = None

    def at(self, rows: Indices | slice = slice(None)) -> Values:
        return self.values[rows if self.codes is None else self.codes[rows]]

    def of_row(self, row: int) -> float:
        return float(self.values[row if self.codes is None else self.codes[row]])

    def only(self, rows: Indices | slice) -> "Scores":
        """If it has codes, its values may include those of other rows."""
        return Scores(self.values[rows]) if self.codes is None else Scores(self.values, self.codes[rows])

    def marked(self, test: Callable[[Values], NDArray[np.bool_]]) -> NDArray[np.bool_]:
        """Whether each row's score passes the test."""
        passes = test(self.values)
        if self.codes is None:
            return passes
        return passes[self.codes] if passes.any() else np.zeros(len(self.codes), bool)
