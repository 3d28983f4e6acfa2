"""What a dataset's columns hold, where that is more than a measurement."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Label = bool | int | str
Path = tuple[str, ...]

MOST_LABELS = 4096
LARGEST_CODE = 2**24
"""Single precision holds every whole number up to this."""
UNSEEN = 0.5
"""The code of a label that the logs lack. No label has it."""
BOOLEANS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso"), False),
}
TRUTHS = {
    **BOOLEANS,
    **dict.fromkeys(("yes", "on", "t", "y", "ja", "oui"), True),
    **dict.fromkeys(("no", "off", "f", "n", "nein", "non"), False),
}


def folded(label: Any) -> str:
    """A label apart from letter case, spacing, a full stop and how its letters are stored."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    words = unicodedata.normalize("NFKC", str(label)).replace("\0", " ").casefold().split()
    return " ".join(words).removesuffix(".")


@dataclass(frozen=True)
class Category:
    """A column of labels. It holds a number as itself, and a word as its place among `labels`."""

    column: int
    labels: tuple[Label, ...]

    @cached_property
    def has_words(self) -> bool:
        return isinstance(self.labels[0], str)

    @cached_property
    def is_switch(self) -> bool:
        """Its codes are 0 for off and 1 for on, however the logs spell those."""
        truths = [TRUTHS.get(folded(label)) for label in self.labels[:3]]
        return isinstance(self.labels[0], bool) or truths == [False, True]

    @cached_property
    def has_numerals(self) -> bool:
        """Some words are digits alone, so a number means such a label, and not a code."""
        return self.has_words and any(str(label).isdecimal() for label in self.labels)

    @property
    def needs_words(self) -> bool:
        """No number can stand for one of its labels."""
        return self.has_words and not self.is_switch

    @cached_property
    def by_code(self) -> dict[int, Label]:
        return {n if self.has_words else int(x): x for n, x in enumerate(self.labels)}

    @cached_property
    def _codes(self) -> dict[str, int]:
        loose = {folded(label): code for code, label in self.by_code.items()}
        spellings: dict[str, int] = {"0": 0, "1": 1, **TRUTHS}
        if self.needs_words:  # logs that only ever have its on or its off hold a Boolean
            spellings = {folded(TRUTHS[word]): n for word, n in loose.items() if word in TRUTHS}
        return spellings | loose | {str(label): code for code, label in self.by_code.items()}

    def code_of(self, label: Any) -> float:
        return float(self._codes.get(str(label), self._codes.get(folded(label), UNSEEN)))

    def listed(self, most: int = 10) -> str:
        more = f" and {len(self.labels) - most:,} more" if len(self.labels) > most else ""
        return ", ".join(map(repr, self.labels[:most])) + more


@dataclass(frozen=True)
class Mask:
    """The observation's `column` is 1 where the action column `action` may take the code `code`."""

    column: int
    action: int
    code: int


@dataclass(frozen=True)
class Part:
    """One array of a Dict or a Tuple. A Tuple's keys are _index_0, _index_1 and so on."""

    path: Path
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Schema:
    observations: tuple[Category, ...] = ()
    actions: tuple[Category, ...] = ()
    """A sole discrete action is listed only if its labels are no plain numbers."""
    action_parts: tuple[Part, ...] = ()
    masks: tuple[Mask, ...] = ()
    mask_size: int = 0
    """So many of the observation's last columns are a mask that was logged apart from it."""
    has_rewards: bool = True

    def categories(self, kind: str) -> dict[int, Category]:
        """By column, for the `kind` observation or action."""
        return {x.column: x for x in (self.actions if kind == "action" else self.observations)}
