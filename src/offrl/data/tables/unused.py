"""What columns that the user gave no part still show of the rows' order."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from offrl.data.columns import table_rows
from offrl.data.tables import times
from offrl.data.tables.numbers import WORDS
from offrl.runtime.errors import OffrlError

PLAIN_NAMES = {
    "episode": re.compile(r"(episode|ep|trajectory|traj|run|trial)(id|idx|index|no|num|number)?"),
    "terminal": re.compile(r"(is)?(dones?|terminals?|terminated|terminations?)"),
    "timeout": re.compile(r"(is)?(timeouts?|truncated|truncations?)"),
    "time": re.compile(r"[tk]|(time|date|day|step|tick|frame|iteration)(?!.*(left|remain|togo)).*"),
}


def plain_role(name: str) -> str | None:
    bare = re.sub(r"[\W_]", "", name.casefold())
    return next((role for role, pattern in PLAIN_NAMES.items() if pattern.fullmatch(bare)), None)


@dataclass(frozen=True)
class Unused:
    """The columns whose plain names suggest a part, in the file's order."""

    cells: dict[str, pl.Series]
    rows: pl.Series

    def require_no_other_ends(self, order: np.ndarray, ends: np.ndarray, has_ids: bool) -> None:
        """Refuse to chain rows across an end that the table marks."""
        for name, column in self.cells.items():
            role, text = plain_role(name), column.cast(pl.String).str.to_lowercase().gather(order)
            if role == "episode" and not has_ids:
                marked = (text != text.shift(-1)).fill_null(False).to_numpy()
                if marked.sum() > max(1, 0.9 * len(marked)):  # a measurement, and no id
                    continue
            elif role in ("terminal", "timeout"):
                flags = text.replace(WORDS).cast(pl.Float64, strict=False).fill_null(0).to_numpy()
                marked = (flags == 1) & np.isin(np.nan_to_num(flags), (0, 1)).all()
                if has_ids:  # which may go on for a row, or for a run of flags, after the end
                    marked &= ~np.roll(marked | ends, -1)
            else:
                continue
            if (missed := marked & ~ends).any():
                raise OffrlError(
                    f"The column {name!r} marks an episode's end in "
                    f"{table_rows(self.rows.gather(order[missed]))}, where nothing that you gave "
                    f"does. Give --{role} {name!r}, or rename it if it means something else."
                )

    def require_steady_clocks(self, order: np.ndarray, ends: np.ndarray) -> None:
        """Refuse to chain rows where a column that ticks like a clock goes back or skips."""
        inside = np.flatnonzero(~ends[:-1])
        for name, column in self.cells.items():
            if plain_role(name) != "time" or len(inside) < 3:
                continue
            faults = [_off_beat(np.diff(x[order])[inside]) for x in self._readings(name, column)]
            if faults and (fewest := min(faults, key=np.sum)).any():
                raise OffrlError(
                    f"The column {name!r} runs backwards or skips after "
                    f"{table_rows(self.rows.gather(order[inside[fewest]]))}, so the rows there do "
                    f"not follow each other. Give --time {name!r}, or rename it if it is no clock."
                )

    def _readings(self, name: str, column: pl.Series) -> list[np.ndarray]:
        try:
            if times.is_numeric(column):
                text = column.cast(pl.String).str.replace(",", ".", literal=True)
                return [text.cast(pl.Float64, strict=False).to_numpy()]
            return times.readings(name, column, self.rows, None)
        except OffrlError:  # nobody said that it is a clock
            return []


def _off_beat(steps: np.ndarray) -> np.ndarray:
    """Per step of a column, whether it goes back or skips. None does if it has no steady beat."""
    sizes, counts = np.unique(steps.round(6), return_counts=True)
    if counts.max() < 0.4 * len(steps) or not np.isfinite(beat := sizes[counts.argmax()]):
        return np.zeros(len(steps), bool)
    if beat == 0:  # coarser than the rows, as a date is
        return (steps < 0) & ~(steps > 0).any()
    return (steps < 0) | (steps > 1.75 * abs(beat))
