"""The one type that holds logged episodes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from offrl.data import declaring, order
from offrl.data.blocks import joined
from offrl.data.columns import (
    as_numbers,
    as_scalars,
    list_rows,
    naming_files,
    require_rows,
    table_rows,
)
from offrl.data.frames import is_frame
from offrl.data.hindsight import Example
from offrl.data.plant import Declarations
from offrl.data.schema import Schema
from offrl.runtime.errors import OffrlError, require_count

if TYPE_CHECKING:
    from offrl.data.memory import Memory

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
    files: tuple[str, ...] = ()
    """The names of the tables, if several were imported as one."""
    no_hidden_causes: bool = False
    """The user vouches that nothing unlogged bore on both the actions and what followed."""
    declared: Declarations = field(default_factory=Declarations)
    is_relabelled: bool = False
    """Its rewards are no longer those that an environment pays."""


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
    """A row for each step, or one integer if they are discrete."""
    rewards: np.ndarray
    """One for each step."""
    terminals: np.ndarray
    """Per step, whether it is a true ending, which a time limit never is."""
    timeouts: np.ndarray
    """Per step, whether a time limit ended the episode there."""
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
    schema: Schema = field(default_factory=Schema)
    memory: "Memory | None" = None
    """Set only in the view that it gives of other logs."""
    lineage: np.ndarray | None = None
    """After editing, a number for each episode that says which one of which data it first was."""

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: Any,
        actions: Any,
        rewards: ArrayLike | None = None,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        next_observations: Any = None,
        episode_ends: ArrayLike | None = None,
        action_masks: ArrayLike | None = None,
        next_action_masks: ArrayLike | None = None,
        discrete: bool = False,
        categories: str | Iterable[str] = (),
        in_order: bool = False,
        no_hidden_causes: bool = False,
        disturbances: str | Iterable[str] = (),
        limit: str | Iterable[str] = (),
        max_move: Any = None,
        copy: bool = True,
    ) -> "Dataset":
        """Build a dataset from one row per step. Either flag ends an episode.

        Observations and actions are arrays of numbers or words, or dicts of such arrays.
        `observations` may hold one more row per episode: the state that its last action reached.
        `episode_ends` marks last rows that are known without saying why the episode ended.
        `action_masks` are 1 for each discrete action that was allowed.
        Numbers are measurements and continuous actions, unless all actions are `discrete`, or
        `categories` names them, as in "observations", "actions[1]" or a dict's key.
        `in_order` vouches that the rows follow each other, where they do not show it.
        `no_hidden_causes` vouches that whatever decided the actions is an observation, or chance.
        `disturbances`, `limit` and `max_move` are as for `import_table`, and name columns as
        `categories` does.
        With `copy=False` the dataset may keep the arrays themselves, which must then never change.
        """
        from offrl.data.rows import from_rows  # not above, since it builds this class

        given = observations, actions, rewards, terminals, timeouts, next_observations, episode_ends
        options: Any = {"discrete": discrete, "categories": categories, "in_order": in_order}
        data = from_rows(*given, action_masks, next_action_masks, copy=copy, **options)
        return declaring.as_plant(data.vouched(no_hidden_causes), disturbances, limit, max_move)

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
        data = cls(
            states=joined(
                [each.observations[: len(each.rewards)] for each in episodes]
                + [each.observations[len(each.rewards) :] for each in episodes]
            ),
            next_rows=next_rows,
            actions=joined([each.actions for each in episodes]),
            rewards=np.concatenate([episode.rewards for episode in episodes]),
            terminals=terminals,
            timeouts=timeouts,
            offsets=offsets,
        )
        return declaring.declared(ended_if_bandit(data), discrete, ())

    @property
    def steps(self) -> int:
        """The number of steps."""
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.offsets) - 1

    @property
    def observations(self) -> np.ndarray:
        """A row for each step."""
        return self.states[: self.steps]

    @property
    def next_observations(self) -> np.ndarray:
        """Where each step led, or NaN if the log does not say."""
        from offrl.data.transitions import Transitions

        return Transitions.of(self).next_observations

    @property
    def observation_names(self) -> tuple[str, ...]:
        """A table's, or the keys of a Dict of single values. Other columns have none."""
        keys = tuple(map("/".join, self.origin.observation_keys))
        return self.origin.observation_names or keys * (len(keys) == self.states[0].size)

    @property
    def has_frames(self) -> bool:
        return is_frame(self.states.shape[1:], self.states.dtype)

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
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

    @cached_property
    def originals(self) -> np.ndarray:
        """Per episode, the first of its copies, which selecting or joining may have made."""
        if self.lineage is None:
            return np.arange(self.episodes)
        _, firsts, kinds = np.unique(self.lineage, return_index=True, return_inverse=True)
        return firsts[kinds]

    @property
    def is_copy(self) -> np.ndarray:
        return self.originals != np.arange(self.episodes)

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

    @property
    def is_bandit(self) -> bool:
        """Each step is a whole episode: a context, an action and its reward."""
        return self.steps == self.episodes and bool(self.terminals.all())

    def vouched(self, no_hidden_causes: object) -> "Dataset":
        """With the user's word that it has no hidden causes, if that is given."""
        if not isinstance(no_hidden_causes, bool | np.bool_):
            raise OffrlError(f"no_hidden_causes is True or False, not {no_hidden_causes!r}.")
        origin = replace(self.origin, no_hidden_causes=True)
        return replace(self, origin=origin) if no_hidden_causes else self

    def require_rewards(self, need: str) -> None:
        if not self.schema.has_rewards:
            raise OffrlError(
                f"{need} needs rewards, and {self.origin.name} has none. Clone it with bc, or "
                "import it again with --reward."
            )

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
        """The sum of the rewards of each episode."""
        return self.per_episode(self.rewards)

    def rows_text(self, rows: np.ndarray) -> str:
        """Rows as the user knows them."""
        numbers = rows if self.table_rows is None else self.table_rows[rows]
        if not self.origin.observation_names:
            return list_rows(numbers)
        return naming_files(table_rows(numbers), self.origin.files)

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

    def select(self, episodes: ArrayLike | slice, *, name: str | None = None) -> "Dataset":
        """The episodes that indices, a slice or a Boolean mask pick, in that order."""
        from offrl.data import editing  # not above, since it builds this class

        data = editing.selected(self, editing.episode_numbers(self, episodes))
        return data.named(name or f"{self.origin.name}-{data.episodes}-episodes")

    def only(self, episodes: ArrayLike) -> "Dataset":
        episodes = np.asarray(episodes)
        if episodes.dtype != bool or episodes.shape != (self.episodes,):
            raise OffrlError(
                f"only takes a Boolean mask with one value for each of the {self.episodes:,} "
                f"episodes, not {episodes.dtype} of shape {episodes.shape}."
            )
        return self.select(episodes, name=self.origin.name)

    def split(self, share: float, *, seed: int = 0) -> "tuple[Dataset, Dataset]":
        """A random `share` of the episodes, and the others. An endless log is cut into pieces."""
        from offrl.data import editing

        data = editing.in_episodes(self)
        if (mask := editing.random_share(data, share, seed)).all():
            raise OffrlError(f"A share of {share:g} leaves none of the {data.episodes:,} episodes.")
        return data.select(mask), data.select(~mask)

    def concatenate(self: Any, others: Any = None, /, *, name: str | None = None) -> "Dataset":
        """`Dataset.concatenate([a, b])` or `a.concatenate([b])`: all their episodes, in order.

        They must have the same columns. Copies of an episode are only ever held out together.
        """
        from offrl.data import editing

        others = [others] if isinstance(others, Dataset) else others
        data = editing.concatenated(self if others is None else [self, *others])
        return data.named(name) if name else data

    def relabel(
        self, rewards: Any, *, name: str | None = None, paid_by_env: bool = False
    ) -> "Dataset":
        """The same steps with other rewards: one for each step, or a function of `Transitions`.

        `paid_by_env` vouches that the environment that you will give pays these very rewards.
        """
        from offrl.data import editing

        data = editing.relabelled(self, rewards, paid_by_env)
        return data.named(name or f"{self.origin.name}-relabelled")

    def named(self, name: str) -> "Dataset":
        """The same data under another name, which reports show."""
        from offrl.data import editing

        return editing.named(self, name)

    def save(self, folder: str | PathLike[str]) -> "Dataset":
        """Write a Minari dataset into a new folder, and return it under that folder's name."""
        from offrl.data.formats import saving

        return saving.save(self, folder)

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per row over each episode."""
        return np.add.reduceat(values, self.offsets[:-1], dtype=np.float64)

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Repeat one value per episode over its rows."""
        return np.repeat(values, self.lengths)

    def running_sum(self, values: np.ndarray) -> np.ndarray:
        """Sum one value per row from each episode's start, up to and including that row."""
        sums, lengths = np.empty(self.steps), self.lengths
        order = np.argsort(lengths, kind="stable")
        for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
            rows = self.offsets[alike, None] + np.arange(lengths[alike[0]])
            sums[rows] = values[rows].cumsum(1, np.float64)
        return sums

    @cached_property
    def content_hash(self) -> str:
        """SHA-256 of everything that training reads; the file's name plays no part."""
        digest = hashlib.sha256()
        steps = (self.actions, self.rewards, self.terminals, self.timeouts, self.next_rows)
        for array in (self.states, *steps, self.offsets):
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        if self.schema != Schema():
            digest.update(repr(self.schema).encode())
        if self.origin.declared:
            digest.update(self.origin.declared.meaning.encode())
        if self.lineage is not None and self.is_copy.any():
            digest.update(self.originals.tobytes())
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


def ended_if_bandit(data: Dataset) -> Dataset:
    """Where all episodes are one step that leads nowhere, nothing but its reward can be learned."""
    if data.steps == data.episodes > 1 and (data.leads_nowhere | data.terminals).all():
        return replace(data, terminals=(ones := np.ones(data.steps, bool)), timeouts=~ones)
    return data
