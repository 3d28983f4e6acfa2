"""The one type that holds logged episodes."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.data import boundaries, order
from offrl.data.blocks import joined, rows_differ
from offrl.data.columns import as_flags, as_numbers, as_scalars, flatten, list_rows, require_rows
from offrl.data.frames import is_frame
from offrl.data.hindsight import Example
from offrl.runtime.errors import OffrlError, require_count

UNKNOWN = -1
"""In `Dataset.next_rows`: the log does not say where this step led."""


@dataclass(frozen=True)
class Origin:
    """What a file says of itself. Nothing here is ever imported or run."""

    name: str = "arrays"
    env: str | None = None
    """The id of the environment to evaluate in."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    reference_returns: tuple[float, float] | None = None
    """The returns that score 0 and 100."""
    reference_source: str | None = None
    describes_env: bool = False
    """The file itself gives the fields above, so references that it lacks are not borrowed."""
    observation_keys: tuple[tuple[str, ...], ...] = ()
    """For Dict or Tuple observations, the path to each part, in the order they are joined."""
    wrappers: tuple[str, ...] = ()
    """Wrappers that change what the environment gives or takes. They are never applied."""
    env_notes: tuple[str, ...] = ()
    """How the environment that made the data differs from the one to evaluate in."""
    reward_limit: float | None = None
    """The logged rewards are the environment's, clipped to this either way."""
    is_maze: bool = False
    """It is D4RL's AntMaze, which names no environment that we have."""
    targets: tuple[int, ...] = ()
    """Episodes that are there only to be matched, and are never trained on."""
    endless: bool = False
    """Its episodes are pieces of a process that goes on."""
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    action_limits: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The lows and the highs that were declared for an imported table."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Episodes in flat arrays: episode `i` is rows `offsets[i]` to `offsets[i + 1]`.

    Row `t` holds an observation, the action taken there and what that action earned.
    """

    states: np.ndarray
    """Every row's observation, then the next observations that are not some row's own."""
    next_rows: np.ndarray
    """Where in `states` each step led, or `UNKNOWN`."""
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    """True endings only, never a time limit."""
    timeouts: np.ndarray
    offsets: np.ndarray
    discrete: bool = False
    origin: Origin = field(default_factory=Origin)
    notes: tuple[str, ...] = ()
    """What had to be decided while reading."""
    source: str | None = None
    """The path or name that loads it again."""
    table_rows: np.ndarray | None = None
    """The row that each of `states` came from, if it was imported or reading moved rows."""
    has_breaks: bool = True
    """Some episodes may end only because the next observation is not the following row."""

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        next_observations: ArrayLike | None = None,
        episode_ends: ArrayLike | None = None,
        discrete: bool = False,
        in_order: bool = False,
        copy: bool = True,
    ) -> "Dataset":
        """Build a dataset from one row per step. Either flag ends an episode.

        `episode_ends` marks last rows that are known without saying why the episode ended.
        `observations` may hold one more row per episode: the state that its last action reached.
        `in_order` vouches that the rows follow each other, where they do not show it.
        Actions are continuous unless `discrete` is set. With `copy=False` the dataset may keep the
        arrays themselves, which must then never change.
        """
        given = observations, actions, rewards, terminals, timeouts, next_observations, episode_ends
        return from_rows(*given, discrete=discrete, in_order=in_order, copy=copy)

    @classmethod
    def from_episodes(cls, episodes: "list[Episode]", *, discrete: bool = False) -> "Dataset":
        """Join episodes whose boundaries are known, so that none is inferred."""
        if not episodes:
            raise OffrlError("There are no episodes.")
        for number, episode in enumerate(episodes):
            for name in ("observations", "actions"):
                shape, first = (getattr(each, name).shape[1:] for each in (episode, episodes[0]))
                if shape != first:
                    raise OffrlError(
                        f"Episode {number} has {name} of shape {shape}, the first has {first}."
                    )
        offsets = np.cumsum([0, *(len(episode.rewards) for episode in episodes)])
        last_rows = offsets[1:] - 1
        has_final = np.array([len(each.observations) > len(each.rewards) for each in episodes])
        next_rows = np.arange(1, offsets[-1] + 1)
        next_rows[last_rows] = np.where(has_final, offsets[-1] + np.cumsum(has_final) - 1, UNKNOWN)
        terminals, timeouts = np.zeros((2, offsets[-1]), bool)
        terminals[last_rows] = [episode.terminated for episode in episodes]
        timeouts[last_rows] = [each.truncated and not each.terminated for each in episodes]
        return cls(
            states=joined(
                [each.observations[: len(each.rewards)] for each in episodes]
                + [each.observations[len(each.rewards) :] for each in episodes]
            ),
            next_rows=next_rows,
            actions=_as_actions(joined([each.actions for each in episodes]), discrete, False),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
            terminals=terminals,
            timeouts=timeouts,
            offsets=offsets,
            discrete=discrete,
        )

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def observations(self) -> np.ndarray:
        return self.states[: self.steps]

    @property
    def has_frames(self) -> bool:
        return is_frame(self.states.shape[1:], self.states.dtype)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def last_rows(self) -> np.ndarray:
        return self.offsets[1:] - 1

    @property
    def timesteps(self) -> np.ndarray:
        """Each row's position in its episode."""
        return np.arange(self.steps) - self.per_row(self.offsets[:-1])

    @property
    def leads_nowhere(self) -> np.ndarray:
        """Per row: it is no true ending, yet the log does not say what followed."""
        return (self.next_rows == UNKNOWN) & ~self.terminals

    @property
    def terminated(self) -> np.ndarray:
        """Per episode: it reached a true ending."""
        return self.terminals[self.last_rows]

    @property
    def truncated(self) -> np.ndarray:
        """Per episode: a time limit ended it."""
        return self.timeouts[self.last_rows]

    @property
    def unfinished(self) -> np.ndarray:
        """Per episode: the log stops with no flag."""
        return ~(self.terminated | self.truncated)

    @property
    def cut_short(self) -> np.ndarray:
        """Per episode: unfinished, or truncated well before the time limit that others reach."""
        lengths = self.lengths
        limit = lengths[self.truncated].max(initial=0)
        is_limit = (lengths[self.truncated] >= limit - 1).sum() >= 2
        return self.unfinished | (is_limit & self.truncated & (lengths < 0.9 * limit))

    @property
    def whole(self) -> np.ndarray:
        """Per episode: its return may be compared with others'.

        The return of one that was cut short lacks its end, so it counts only when most steps are
        in such episodes, as in the log of an endless process.
        """
        if self.lengths[self.cut_short].sum() > self.steps / 2:
            return np.ones(self.episodes, bool)
        return ~self.cut_short

    @property
    def can_end_early(self) -> bool:
        """True endings come at different times, so an offset to the rewards changes the task."""
        return bool(self.terminals.any() and (self.is_loose or np.ptp(self.lengths[self.whole])))

    @property
    def is_unordered(self) -> bool:
        """Its rows were not shown to follow each other, so none is known to lead anywhere."""
        return self.steps > self.episodes and bool((self.next_rows == UNKNOWN).all())

    @property
    def is_loose(self) -> bool:
        """It is transitions in no order, such as a replay buffer's samples, and not episodes."""
        alone = self.unfinished & (self.lengths == 1) & (self.next_rows[self.last_rows] != UNKNOWN)
        return self.has_breaks and bool(alone.sum() >= max(10, self.episodes / 10))

    def require_order(self) -> None:
        if self.is_unordered:
            raise OffrlError(
                f"{self.origin.name} can only be cloned, with bc and the dense reward. "
                + order.NOT_IN_ORDER
                + order.way_out(is_table=bool(self.origin.observation_names))
            )

    def require_episodes(self, need: str) -> None:
        """Refuse data in which returns and histories mean nothing."""
        self.require_order()
        if self.is_loose:
            raise OffrlError(
                f"{need} needs whole episodes, but {self.origin.name} holds single transitions: "
                "the next observations are not the following rows. Put the rows in order, or use "
                "bc or a value learner such as iql, with the dense reward and an environment."
            )

    @property
    def returns(self) -> np.ndarray:
        return self.per_episode(self.rewards)

    def rows_text(self, rows: np.ndarray) -> str:
        """Rows as the user knows them."""
        numbers = rows if self.table_rows is None else self.table_rows[rows]
        return list_rows(numbers, "table row" if self.origin.observation_names else "row")

    def columns_text(self, kind: str, columns: ArrayLike) -> str:
        """Observation or action columns, by name if they have one."""
        names = self.origin.action_names if kind == "action" else self.origin.observation_names
        numbers = np.atleast_1d(columns)
        return list_rows([repr(names[n]) for n in numbers] if names else numbers, "column")

    def episode(self, number: int) -> Example:
        """One episode's observations, actions and rewards, such as a policy takes as its target."""
        number = require_count("episode", number, least=-self.episodes, most=self.episodes - 1)
        number %= self.episodes
        rows = slice(self.offsets[number], self.offsets[number + 1])
        return Example(self.states[rows], self.actions[rows], self.rewards[rows])

    def only(self, episodes: ArrayLike) -> "Dataset":
        """The episodes that a Boolean mask picks."""
        episodes = np.asarray(episodes)
        if episodes.dtype != bool or episodes.shape != (self.episodes,):
            raise OffrlError(
                f"only takes a Boolean mask with one value for each of the {self.episodes:,} "
                f"episodes, not {episodes.dtype} of shape {episodes.shape}."
            )
        if not episodes.any():
            raise OffrlError("The mask picks no episode.")
        rows = np.flatnonzero(self.per_row(episodes))
        kept = np.concatenate([rows, self.next_rows[rows][self.next_rows[rows] >= self.steps]])
        places = np.full(len(self.states) + 1, UNKNOWN)  # so that UNKNOWN itself stays
        places[kept] = np.arange(len(kept))
        steps = ("actions", "rewards", "terminals", "timeouts")
        return replace(
            self,
            states=self.states[kept],
            next_rows=places[self.next_rows[rows]],
            offsets=np.append(0, np.cumsum(self.lengths[episodes])),
            origin=replace(self.origin, targets=()),
            source=None,
            table_rows=None if self.table_rows is None else self.table_rows[kept],
            **{name: getattr(self, name)[rows] for name in steps},
        )

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per row over each episode."""
        return np.add.reduceat(values, self.offsets[:-1], dtype=np.float64)

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Repeat one value per episode over its rows."""
        return np.repeat(values, self.lengths)

    def running_sum(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per row from each episode's start, up to and including that row."""
        parts = np.split(values, self.offsets[1:-1])
        return np.concatenate([np.cumsum(part, dtype=np.float64) for part in parts])

    @cached_property
    def content_hash(self) -> str:
        """SHA-256 of everything that training reads; the file's name plays no part."""
        digest = hashlib.sha256()
        steps = (self.actions, self.rewards, self.terminals, self.timeouts, self.next_rows)
        for array in (self.states, *steps, self.offsets):
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        return f"Dataset({self.origin.name!r}, {self.episodes:,} episodes, {self.steps:,} steps)"


@dataclass(frozen=True)
class Episode:
    """One episode, checked: T actions and rewards, and T or T + 1 observations."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    truncated: bool

    @classmethod
    def checked(
        cls,
        observations: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        *,
        terminated: bool,
        truncated: bool,
    ) -> "Episode":
        earned = as_scalars("rewards", rewards)
        seen, taken = as_numbers("observations", observations), as_numbers("actions", actions)
        if len(earned) == 0:
            raise OffrlError("it has no steps.")
        require_rows(len(earned), actions=taken)
        if len(seen) != len(earned) + 1:
            require_rows(len(earned), observations=seen)
        return cls(seen, taken, earned, terminated, truncated)


def from_rows(
    observations: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    terminals: ArrayLike | None = None,
    timeouts: ArrayLike | None = None,
    next_observations: ArrayLike | None = None,
    episode_ends: ArrayLike | None = None,
    *,
    discrete: bool = False,
    in_order: bool = False,
    copy: bool = False,
    joins_terminal_runs: bool = False,
) -> Dataset:
    """`Dataset.from_arrays`, with what only a reader can know of a file."""
    earned = as_scalars("rewards", rewards)
    steps = len(earned)
    if steps == 0:
        raise OffrlError("There are no steps: 'rewards' is empty.")
    taken = _as_actions(actions, discrete, copy)
    seen = as_numbers("observations", observations, copy=copy)
    flags = {"terminals": terminals, "timeouts": timeouts, "episode_ends": episode_ends}
    ended, timed_out, known = (
        np.zeros(steps, bool) if values is None else as_flags(name, values)
        for name, values in flags.items()
    )
    require_rows(steps, actions=taken, terminals=ended, timeouts=timed_out, episode_ends=known)

    reached = None
    flagged = boundaries.offsets_of(ended | timed_out | known)
    if next_observations is not None:
        reached = as_numbers("next_observations", next_observations, copy=False)
    elif len(seen) == steps + len(flagged) - 1:
        seen, reached = np.delete(seen, _final_rows(flagged), 0), _without_first(seen, flagged)
    require_rows(steps, observations=seen)
    if reached is not None and reached.shape != seen.shape:
        raise OffrlError(
            f"'next_observations' has shape {reached.shape}, 'observations' {seen.shape}."
        )

    has_frames = is_frame(seen.shape[1:], seen.dtype)
    rows, notes = order.real_steps(seen, reached, earned, ended | timed_out | known, list_rows)
    if rows is not None:
        seen, taken, earned, ended, timed_out, known = (
            joined([each[rows]]) for each in (seen, taken, earned, ended, timed_out, known)
        )
        reached = None if reached is None else reached[rows]

    def place(found: np.ndarray) -> str:
        return list_rows(found if rows is None else rows[found])

    if terminals is None and not has_frames and known.any():
        outcomes = [earned, *flatten(seen if reached is None else reached).T]
        candidates = np.flatnonzero(known & ~timed_out)
        if (found := boundaries.evident_endings(outcomes, known | timed_out, candidates)).size:
            ended[found] = True
            notes.append(boundaries.endings_note(len(found), "'terminals' with all values 0"))
    # Pixels are no measure of how far a step went, so frames are cut by their flags alone.
    clues = (seen[:, 0, :0], None) if has_frames else (seen, reached)
    declared = None if timeouts is None else timed_out
    cuts = boundaries.find(*clues, ended, declared, known, place, joins_terminal_runs)
    states, next_rows = link(seen, reached, cuts.offsets, cuts.false_next)
    if reached is None and not has_frames and not in_order:
        shown = order.evidence([seen, taken, earned], next_rows == UNKNOWN, bool(known.any()))
        notes += [order.ASSUMED_ORDER] * (shown == "assumed")
        if shown == "absent":
            next_rows[:] = UNKNOWN
    return Dataset(
        states=states,
        next_rows=next_rows,
        actions=taken,
        rewards=earned,
        terminals=cuts.terminals,
        timeouts=cuts.timeouts,
        offsets=cuts.offsets,
        discrete=discrete,
        notes=(*notes, *cuts.notes),
        has_breaks=bool(len(cuts.offsets) > len(boundaries.offsets_of(ended | timed_out | known))),
        table_rows=None if rows is None else np.append(rows, rows[next_rows >= len(rows)]),
    )


def _as_actions(actions: ArrayLike, discrete: bool, copy: bool = True) -> np.ndarray:
    if not discrete:
        return as_numbers("actions", actions, copy=copy)
    choices = as_scalars("actions", actions)
    if (fractional := np.flatnonzero(choices != np.round(choices))).size:
        row = fractional[0]
        raise OffrlError(f"Discrete 'actions' must be whole numbers; row {row} is {choices[row]}.")
    return choices.astype(np.int64)


def _final_rows(offsets: np.ndarray) -> np.ndarray:
    """Where each episode's last state lies, when every episode has one more state than steps."""
    return offsets[1:] + np.arange(len(offsets) - 1)


def _without_first(states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.delete(states, _final_rows(offsets) - np.diff(offsets), 0)


def link(
    seen: np.ndarray, reached: np.ndarray | None, offsets: np.ndarray, unusable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`states` and `next_rows`, storing a next observation only if it is not the next row."""
    next_rows = np.arange(1, len(seen) + 1)
    next_rows[offsets[1:] - 1] = next_rows[unusable] = UNKNOWN
    if reached is None:
        return seen, next_rows
    apart = next_rows == UNKNOWN
    apart[:-1] |= rows_differ(reached[:-1], seen[1:])
    apart &= ~unusable
    next_rows[apart] = len(seen) + np.arange(apart.sum())
    return joined([seen, reached[apart]]), next_rows
