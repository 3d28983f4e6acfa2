"""What columns that the user gave no part still show of the rows' order."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from offrl.data.tables import times
from offrl.data.tables.table import table_rows
from offrl.errors import OffrlError

PLAIN_NAMES = {
    "episode": re.compile(r"(episode|ep|trajectory|traj)(id|idx|index|no|num|number)?"),
    "terminal": re.compile(r"(is)?(dones?|terminals?|terminated|terminations?)"),
    "timeout": re.compile(r"(is)?(timeouts?|truncated|truncations?)"),
    "time": re.compile(r"t|time|timestamp|date|datetime|step|timestep"),
}
_SET, _UNSET = ["1", "1.0", "true"], ["0", "0.0", "false"]


def plain_role(name: str) -> str | None:
    bare = re.sub(r"[\W_]", "", name.casefold())
    return next((role for role, pattern in PLAIN_NAMES.items() if pattern.fullmatch(bare)), None)


@dataclass(frozen=True)
class Unused:
    """The columns whose plain names suggest a part, in the file's order."""

    cells: dict[str, pl.Series]
    rows: pl.Series

    def require_no_other_ends(self, order: np.ndarray, ends: np.ndarray) -> None:
        """Refuse to chain rows across an end that the table marks."""
        for name, column in self.cells.items():
            if (role := plain_role(name)) == "time":
                continue
            text = column.cast(pl.String).str.to_lowercase().gather(order)
            if role == "episode":
                marked = text != text.shift(-1)
            elif text.drop_nulls().is_in(_SET + _UNSET).all():
                marked = text.is_in(_SET)
            else:
                continue
            if (missed := marked.fill_null(False).to_numpy() & ~ends).any():
                raise OffrlError(
                    f"The column {name!r} marks an episode's end in "
                    f"{table_rows(self.rows.gather(order[missed]))}, where nothing that you gave "
                    f"does. Give --{role} {name!r}, or rename it if it means something else."
                )

    def clock_runs_forward(self, order: np.ndarray, ends: np.ndarray) -> bool | None:
        """None if there is no clock. One that runs backwards throughout is an error."""
        verdict = None
        for name, column in self.cells.items():
            if plain_role(name) != "time" or ends.all():
                continue
            steps = [np.diff(each[order])[~ends[:-1]] for each in self._readings(name, column)]
            if any((each > 0).all() for each in steps):
                return True
            if any(len(each) >= 3 and np.mean(each < 0) > 0.9 for each in steps):
                raise OffrlError(
                    f"The column {name!r} runs backwards, so the newest row seems to be first. "
                    f"Give --time {name!r}, or rename it if it is no clock."
                )
            if any(np.mean(each < 0) > 0.3 for each in steps):
                verdict = False
        return verdict

    def _readings(self, name: str, column: pl.Series) -> list[np.ndarray]:
        try:
            if times.is_numeric(column):
                text = column.cast(pl.String).str.replace(",", ".", literal=True)
                return [text.cast(pl.Float64, strict=False).to_numpy()]
            return times.readings(name, column, self.rows, None)
        except OffrlError:  # nobody said that it is a clock
            return []
