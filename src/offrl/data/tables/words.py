"""Columns of labels, and how they are told from numbers that were written badly."""

import numpy as np
import polars as pl

from offrl.data.schema import BOOLEANS, MOST_LABELS, TRUTHS, Label, folded
from offrl.data.tables.numbers import MISSING, has_vectors
from offrl.data.tables.table import ENCODING_HINT, UNREADABLE
from offrl.runtime.errors import OffrlError

FEW_LABELS, FEWEST_ROWS_PER_LABEL = 12, 4
_NUMBER = r"^\P{L}*\d|\d[.,]\d|(?i)^\W*inf(inity)?$"
"""Perhaps with a unit, as in 12 kg or EUR 4.50."""
_PLAIN_NUMBER = r"^[+-]?(0|[1-9]\d{0,6})([.,]\d+)?$"
_LETTERS = {"y", "yes", "n", "no"}, {"t", "true", "f", "false"}

Coded = tuple[np.ndarray, tuple[Label, ...]]
"""Each row's code, NaN where it is missing; and the labels."""


def as_labels(name: str, column: pl.Series, is_declared: bool) -> Coded | None:
    """None if the column is to be read as numbers."""
    if column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy(), (False, True)
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    if not (is_text or (is_declared and column.dtype.is_integer())):
        return None
    text = column.cast(pl.String)
    if has_vectors(text) or (not is_declared and text.head(1000).str.contains(_NUMBER).any()):
        return None
    text = text.str.strip_chars().str.normalize().replace("", None)
    counts = text.drop_nulls().alias("label").value_counts().sort("count", "label", descending=True)
    spellings = counts["label"]
    known = spellings.filter(
        ~spellings.str.to_lowercase().is_in(MISSING) & ~spellings.str.contains("^#.*[!?]$")
    )
    if known.is_empty() or known.str.contains(_PLAIN_NUMBER).all():
        return None
    is_pair = len({*map(folded, known)}) == 2
    found = _switch(known.to_list()) if is_pair or not is_declared else None
    if found is None and is_declared:
        found = {label: label for label in spellings}
    elif found is None:
        is_few = len(known) <= min(MOST_LABELS, max(FEW_LABELS, len(text) / FEWEST_ROWS_PER_LABEL))
        has_booleans = known.str.to_lowercase().is_in(list(BOOLEANS)).any()  # and a stray word
        if has_booleans or known.str.contains(_NUMBER).any():
            return None
        if not is_few:
            raise OffrlError(
                f"Column {name!r} has {len(known):,} different texts, such as {known[0][:40]!r}. "
                "If they are labels, name it in --categories."
            )
        commonest = {folded(label): label for label in known.reverse()}
        found = {label: commonest[folded(label)] for label in known}
    if spellings.str.contains(UNREADABLE, literal=True).any():
        raise OffrlError(f"{name!r} has characters that cannot be read. {ENCODING_HINT}")
    return _coded(text, found)


def _switch(words: list[str]) -> dict[str, Label] | None:
    """What each spelling stands for, if they all say on or off. Words such as those two stay."""
    if any(folded(word) in BOOLEANS for word in words):
        words = [word for word in words if folded(word) != "none"]  # as Python writes a gap
    truths = {word: TRUTHS.get(folded(word)) for word in words}
    kinds, sides = set(map(folded, words)), set(truths.values())
    has_letters = any(len(kind) == 1 for kind in kinds)
    is_mixed = has_letters and not any(kinds <= family for family in _LETTERS)
    if None in sides or not words or is_mixed or (len(sides) == 1 and len(kinds) > 1):
        return None
    if len(kinds) != 2 or kinds & BOOLEANS.keys():
        return {word: bool(truth) for word, truth in truths.items()}
    commonest = {truth: word for word, truth in reversed(truths.items())}
    return {word: commonest[truth] for word, truth in truths.items()}


def _coded(text: pl.Series, meanings: dict[str, Label]) -> Coded:
    labels = sorted(set(meanings.values()), key=str)
    if isinstance(labels[0], bool):
        labels = [False, True]
    elif [TRUTHS.get(folded(label)) for label in labels] == [True, False]:
        labels.reverse()
    places = {label: float(code) for code, label in enumerate(labels)}
    codes = {spelling: places[label] for spelling, label in meanings.items()}
    return text.replace_strict(codes, default=None, return_dtype=pl.Float64).to_numpy(), tuple(
        labels
    )
