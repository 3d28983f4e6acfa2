"""What the user says of a table, and which columns then play which part."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from offrl.data.order import later_twins
from offrl.data.tables.expression import Expression
from offrl.data.tables.table import Table, named
from offrl.runtime.errors import OffrlError

_REWARD = re.compile(r"(?i)(.*[\W_])?rewards?|rews?")


def _listed(names: Any) -> Any:
    if not isinstance(names, str):
        return () if names is None else names
    return [name for name in next(csv.reader([names], skipinitialspace=True), []) if name]


def _limits(given: Any) -> Any:
    return [pair.split(":") for pair in given.split(",")] if isinstance(given, str) else given


Limits = Annotated[Sequence[tuple[float, float]] | tuple[float, float], BeforeValidator(_limits)]
Names = Annotated[Sequence[str], BeforeValidator(_listed)]


class Options(BaseModel):
    """What the user says of a table. `offrl import --help` explains each."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    observations: Annotated[Names, Field(min_length=1)]
    actions: Annotated[Names, Field(min_length=1)]
    reward: str | None = None
    next_observations: Names | None = None
    episode: Names = ()
    time: str | None = None
    terminal: str | None = None
    timeout: str | None = None
    discrete: bool = False
    categories: Names = ()
    allowed: Names = ()
    disturbances: Names = ()
    reward_timing: Literal["same", "next"] = "same"
    action_limits: Limits | None = None
    gap: Annotated[float, Field(gt=0)] | None = None
    episode_steps: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    drop_missing: bool = False
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Roles:
    """The positions of the columns that play each part."""

    observations: list[int]
    later: list[int]
    actions: list[int]
    allowed: list[int]
    episode: list[int]
    clock: int | None
    declared: list[int]
    formulas: dict[str, Expression]
    inputs: dict[str, dict[str, int]]
    """For each formula, its columns by the names that it uses."""

    @classmethod
    def of(cls, table: Table, options: Options) -> "Roles":
        def single(role: str, name: str) -> int:
            if len(found := table.positions([name])) > 1:
                raise OffrlError(
                    f"The {role} must be one column, but {name!r} matches {len(found)}."
                )
            return found[0]

        def expression(role: str, text: str) -> Expression:
            if table.matches(text):
                return Expression.of_column(text, role)
            return Expression(text, role, table.names)

        texts = {role: getattr(options, role) for role in ("reward", "terminal", "timeout")}
        formulas = {"reward": Expression("0")} | {
            k: expression(k, x) for k, x in texts.items() if x
        }
        inputs = {
            role: {name: single(role, name) for name in formula.columns}
            for role, formula in formulas.items()
        }
        clock = single("time", options.time) if options.time else None
        episode = table.positions(options.episode)
        taken = {*episode, *(() if clock is None else (clock,))}
        taken |= {
            n for role, own in inputs.items() if formulas[role].is_column for n in own.values()
        }
        allowed = table.positions(options.allowed, taken)
        actions = table.positions(options.actions, {*taken, *allowed})
        observations, later = _observations(table, options, {*taken, *actions})
        if both := set(actions) & set(observations):
            raise OffrlError(f"{table.names[min(both)]!r} is both an observation and an action.")
        declared = table.positions(options.categories)
        roles = cls(
            observations, later, actions, allowed, episode, clock, declared, formulas, inputs
        )
        roles._require_no_oversight(table.names, options)
        return roles

    def _require_no_oversight(self, names: list[str], options: Options) -> None:
        valued = self.valued
        for n, name in enumerate(names):
            if n not in valued and name in options.categories:
                raise OffrlError(f"{name!r} is in --categories, but plays no part.")
            is_reward = _REWARD.fullmatch(name) or (name in ("r", "R") and n not in valued)
            if is_reward and options.reward is None:
                raise OffrlError(
                    f"The option 'reward' is missing, though there is a column {name!r}. Give "
                    f"--reward {name!r}, or --reward '' for demonstrations without rewards."
                )

    @property
    def valued(self) -> set[int]:
        """Those whose cells are numbers or labels."""
        inputs = (n for own in self.inputs.values() for n in own.values())
        return {*self.observations, *self.later, *self.actions, *inputs}


def _observations(table: Table, options: Options, taken: set[int]) -> tuple[list[int], list[int]]:
    """The positions of the observations, and of their next values if the table has those."""
    names, later = table.names, table.positions(options.next_observations or (), taken)
    seen = table.positions(
        [*options.observations, *options.disturbances, *options.allowed], {*taken, *later}
    )
    if both := set(seen) & set(later):
        raise OffrlError(f"{names[min(both)]!r} is both an observation and a next observation.")
    if options.next_observations is not None:
        twins = later_twins((names[n] for n in seen), (names[n] for n in later))
        is_named = len(set(twins.values())) == len(seen) == len(later)
        return seen, [names.index(twin) for twin in twins.values()] if is_named else later
    listed = {n for name in options.observations for n in named(names, name)}
    free = (name for n, name in enumerate(names) if n not in taken and n not in listed)
    twins = later_twins((names[n] for n in seen), free)
    matched = [names[n] for n in seen if names[n] in twins.values()]
    present = [n for n in seen if names[n] not in matched]
    if all(names[n] in twins for n in present):
        return present, table.positions([twins[names[n]] for n in present])
    if matched:
        raise OffrlError(
            f"The observations' pattern takes in {matched[0]!r}, which looks like a next "
            "observation, and so is not known when the policy acts. List them by name."
        )
    return seen, []
