"""What every method provides. A method knows no files, environments or progress bars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import BeforeValidator, Field

from offrl.algorithms.conditioning import Conditioning, Statistic
from offrl.algorithms.presets import Settings, by_preset
from offrl.data import holdout, streams
from offrl.data.buffer import Buffer
from offrl.data.choices import Choices
from offrl.data.dataset import Dataset
from offrl.data.memory import Memory
from offrl.data.scaling import Scaling
from offrl.data.segments import Batch
from offrl.nets.frames import Frames, Inputs
from offrl.runtime.errors import did_you_mean

Metrics = dict[str, Array]
Values = Float[Array, " batch"]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def as_list(value: Any) -> Any:
    """A list of whole numbers may also be written 256,256, and a list of one as 256."""
    if isinstance(value, str):
        return [part for part in value.strip("[]() ").split(",") if part]
    return [value] if isinstance(value, int) else value


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(
                f"not a known name.{did_you_mean(name, names)} Known: {', '.join(names)}"
            )
        return name

    return check


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0, lt=2**31)]
"""The type of a setting that is a whole number above 0."""
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
"""The type of a setting that is a number above 0."""
NonNegative = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
"""The type of a setting that is 0 or more."""
Share = Annotated[Positive, Field(le=1)]
"""The type of a setting that is above 0 and at most 1."""
BelowOne = Annotated[NonNegative, Field(lt=1)]
"""The type of a setting that is at least 0 and below 1."""
Inside = Annotated[Positive, Field(lt=1)]
"""The type of a setting that is above 0 and below 1."""
HeldOut = BelowOne | Literal["targets", "auto"]
Lookback = (
    Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, le=256)] | Literal["auto", "declared"]
)
Sizes = Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1)]
"""The type of a setting that is a list of layer sizes."""


@dataclass(frozen=True)
class Spec:
    """What `init` may know of the data, in the networks' units."""

    observation_size: int
    """The number of inputs."""
    action_size: int
    """The number of outputs."""
    horizon: int = 1
    """The longest episode's length."""
    reward_mean: float = 0.0
    """The mean reward of a step."""
    reward_std: float = 1.0
    """The standard deviation of the rewards."""
    return_range: tuple[float, float] = (0.0, 1.0)
    """The lowest and the highest return of an episode."""
    terminal_share: float = 0.0
    """The share of steps that are true endings."""
    binary_returns: bool = False
    """Every return-to-go is 0 or 1."""
    columns: tuple[int, ...] = ()
    """Which of the data's observation columns the networks see."""
    discrete: bool = False
    """Actions are one-hot rows of `action_size`."""
    frame_shape: tuple[int, ...] = ()
    condition_size: int = 1
    """Of the statistic of its future that each step is conditioned on."""
    choices: Choices = field(default_factory=Choices)
    """The discrete parts of an action, and the inputs that say which values are allowed."""
    memory: Memory | None = None
    """If there is one, the inputs are its rows, and continuous actions are moves."""

    @property
    def label_groups(self) -> tuple[tuple[int, int], ...]:
        """Where the indicators of each category start and stop among the inputs."""
        _, starts, counts = np.unique(self.columns, return_index=True, return_counts=True)
        return tuple((int(n), int(n + k)) for n, k in zip(starts, counts, strict=True) if k > 1)

    @classmethod
    def of(cls, scaling: Scaling, horizon: int, memory: Memory | None = None) -> "Spec":
        """With nothing of the rewards yet."""
        return cls(
            observation_size=memory.width if memory else len(scaling.columns),
            action_size=len(scaling.outputs[0]),
            horizon=horizon,
            columns=tuple(scaling.columns.tolist()),
            discrete=scaling.discrete,
            frame_shape=scaling.frame_shape,
            choices=scaling.action_choices(by_input=True),
            memory=memory,
        )


# What is measured decides no shape, so it is traced, and all data of one shape shares a program.
_MEASURED = ["reward_mean", "reward_std", "return_range", "terminal_share"]
jax.tree_util.register_dataclass(
    Spec, _MEASURED, [each.name for each in fields(Spec) if each.name not in _MEASURED]
)


class Phase(NamedTuple):
    """A part of training with an update of its own, such as cloning before learning a critic."""

    update: Callable[[Any, Any, PRNGKeyArray], tuple[Any, Metrics]]
    until: float = 1.0
    """The share of all updates after which it ends."""


class Trainable(Settings, ABC):
    """Settings, and the pure functions of them that the training loop calls."""

    steps: Count = 1_000_000
    """Gradient updates."""
    batch_size: Count = 256
    """Examples per update."""

    @abstractmethod
    def init(self, key: PRNGKeyArray, spec: Spec) -> Any:
        """The state before any update."""

    @abstractmethod
    def update(self, state: Any, batch: Any, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """One gradient update: the new state, and scalars to log."""

    def sample(self, buffer: Buffer, key: PRNGKeyArray) -> Any:
        """The batch for one update."""
        return buffer.transitions(self.batch_size, key=key)

    @property
    def phases(self) -> list[Phase]:
        """The parts of training, in order. By default there is one, with `update`."""
        return [Phase(self.update)]


class Algorithm(Trainable):
    """The base of every offline method. Its fields are its settings.

    Define `init` and `update`; every other hook is optional. The training state is any pytree of
    arrays with an `actor` attribute, which is all that acting needs.
    """

    revision: ClassVar[int] = 1
    """Raised when a change in offrl alters the method's results, so that no study reuses them."""
    takes: ClassVar[Collection[str]] = ()
    """Whether it can take "discrete" actions, and "frames", with `frame_stack` and `channels`."""
    picks_among_candidates: ClassVar[bool] = False
    """So that rounding can change a continuous action by much."""
    keeps_limits: ClassVar[bool] = False
    """It heeds a plant's limits itself. Other methods get lower rewards where one is broken."""

    held_out: HeldOut = by_preset("auto", fast_logs=holdout.LOGS_SHARE)
    """The share of episodes kept from training, or `targets` for those that `match` uses."""
    lookback: Lookback = "declared"
    """Past steps to see, with actions as moves: a number, auto, or declared (auto on a plant)."""

    def remembers(self, data: Dataset) -> bool:
        return self.lookback != "declared" or bool(data.origin.declared)

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        """Per row, whether to learn from it, or its weight. `rewards` are the chosen scheme's."""
        return np.ones(data.steps, bool)

    def extras(
        self, data: Dataset, rewards: np.ndarray, scaling: Scaling, weights: np.ndarray
    ) -> Any:
        """Arrays of its own, for `sample` to find in the buffer.

        `rewards` are in the method's `reward_unit`, and held-out rows weigh 0.
        """
        return None

    def held_out_rows(self, data: Dataset) -> np.ndarray:
        """Per row, whether training must never see it."""
        is_stream = streams.is_stream(data) and self.remembers(data)
        spread = streams.held_stretches if is_stream else holdout.spread_episodes
        held = spread(data, 0 if isinstance(self.held_out, str) else self.held_out)
        held[list(data.origin.targets)] = True
        follows_examples = isinstance(self.conditioning, Statistic) and self.held_out != 0
        if self.held_out == "targets" or follows_examples:
            held[holdout.target_episodes(data)] = True
        if held.any():
            return data.per_row(holdout.with_copies(data, held))
        # Single steps serve for checking a critic where no episode can be spared.
        is_checked = isinstance(self, HasCritic) and self.held_out != 0
        return holdout.scattered_rows(data, 0.05 * is_checked)

    def inputs(self: Any, spec: Spec) -> Inputs:
        """What to give a network as its `inputs`, so that it can also read frames."""
        if spec.frame_shape:
            return Frames(spec.frame_shape, self.frame_stack, self.channels)
        return spec.observation_size

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        """What rewards are divided by, in training and in acting."""
        return 1.0

    @property
    def history(self) -> int:
        """How many steps `act` is shown."""
        return 1

    @property
    def conditioning(self) -> Conditioning:
        """What the policy is given to achieve: None, "return", "goal" or an example's statistic."""
        return None

    @property
    def heeds_rewards(self) -> bool:
        """Whether acting goes by the return that is still lacking, and so needs each reward."""
        return self.conditioning == "return"

    @property
    def supports_best_return(self) -> bool:
        """Whether it is trained to be asked for the data's best return, from any state."""
        return False

    @property
    def needs_episodes(self) -> bool:
        """Whether it goes by returns or histories, which single transitions do not have."""
        return self.conditioning is not None or self.history > 1

    @property
    def needs_rewards(self) -> bool:
        """Whether it cannot learn from demonstrations that have none."""
        asked = self.conditioning
        if isinstance(asked, Statistic):
            return asked.feature in ("reward", "step")
        return asked != "goal"

    @property
    def needs_order(self) -> bool:
        """Whether it must know where each step led."""
        return isinstance(self, HasCritic)

    def critic_of(self, state: Any) -> "tuple[HasCritic | None, Any]":
        """What gives the method's Q, if anything does, and that part of the state."""
        return self if isinstance(self, HasCritic) else None, state

    def summarise(self, actor: Any, statistic: Array) -> Array:
        """What `act` is shown at each step of an example. The last row serves all later steps."""
        return statistic

    def fresh_memory(self, actor: Any, count: int) -> Any:
        """What `act` carries from step to step, at the start of `count` episodes."""
        return None

    def act(
        self, actor: Any, history: Batch, memory: Any
    ) -> tuple[Float[Array, "batch action"], Any]:
        """For each history's last step, the action in [-1, 1] or a score for each discrete one.

        Also the memory for the next step.
        """
        return actor(history.observations[:, -1]), memory


@runtime_checkable
class HasCritic(Protocol):
    """A method whose values can be checked against what really happened."""

    discount: float
    reward_factor: float

    def shaped(self, rewards: Any) -> Any: ...

    def q(self, state: Any, observations: Array, actions: Array) -> Values: ...

    def next_value(self, state: Any, batch: Batch, key: PRNGKeyArray) -> Values: ...

    def backup(self, batch: Batch, next_value: Values) -> Values: ...


@runtime_checkable
class SharesPhases(Protocol):
    """A method whose first phases another run can do for it."""

    def resumed_from(self, state: Any, other: Any) -> tuple[Any, int]:
        """A new `state` as it would be after those phases, and how many they are.

        `other` is the final state of a run with the same seed, data and settings for them.
        """


@runtime_checkable
class Explores(Protocol):
    """A method that `offrl finetune` can continue online."""

    def explore(self, actor: Any, history: Batch, memory: Any, noise: Array) -> tuple[Array, Any]:
        """As `act`, but sampled, from standard normal `noise`."""
