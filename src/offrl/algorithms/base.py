"""What every method provides. A method knows no files, environments or progress bars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offrl.data import holdout
from offrl.data.buffer import Buffer, Windows
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.errors import OffrlError, did_you_mean, invalid_values, unknown_name
from offrl.nets.frames import Frames, Inputs

PRESETS = ("fast", "paper")
Metrics = dict[str, Array]
Tailoring = Mapping[str, Mapping[str, Any]]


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
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
Share = Annotated[Positive, Field(le=1)]
BelowOne = Annotated[NonNegative, Field(lt=1)]
HeldOut = BelowOne | Literal["targets", "auto"]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1)]


@dataclass(frozen=True)
class Spec:
    """What `init` may know of the data, in the networks' units."""

    observation_size: int
    action_size: int
    horizon: int = 1
    """The longest episode's length."""
    reward_mean: float = 0.0
    reward_deviation: float = 1.0
    return_range: tuple[float, float] = (0.0, 1.0)
    terminal_share: float = 0.0
    binary_returns: bool = False
    """Every return-to-go is 0 or 1."""
    columns: tuple[int, ...] = ()
    """Which of the data's observation columns the networks see."""
    discrete: bool = False
    """Actions are one-hot rows of `action_size`."""
    frame_shape: tuple[int, ...] = ()
    condition_size: int = 1
    """Of what each step is told of its future."""

    @classmethod
    def of(cls, scaling: Scaling, horizon: int) -> "Spec":
        """With nothing of the rewards yet."""
        return cls(
            observation_size=len(scaling.columns),
            action_size=len(scaling.choices if scaling.discrete else scaling.action_low),
            horizon=horizon,
            columns=tuple(scaling.columns.tolist()),
            discrete=scaling.discrete,
            frame_shape=scaling.frame_shape,
        )


# What is measured decides no shape, so it is traced, and all data of one shape shares a program.
_MEASURED = ["reward_mean", "reward_deviation", "return_range", "terminal_share"]
jax.tree_util.register_dataclass(
    Spec, _MEASURED, [each.name for each in fields(Spec) if each.name not in _MEASURED]
)


class Settings(BaseModel):
    """Checked, hashable settings. Fields default to the published values, the `paper` preset."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,  # until the fields are inherited, below
    )

    fast: ClassVar[Mapping[str, Any]] = {}
    """The settings in which the `fast` preset differs."""
    tailored: ClassVar[Tailoring] = {}
    """Further changes, each where all words of its key are the preset or traits of the data."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Inherit each field as Python would. pydantic takes the first base's, however remote."""
        found = dict(cls.model_fields)
        for name in found:
            owner: Any = next(each for each in cls.__mro__ if name in get_annotations(each))
            cls.model_fields[name] = getattr(owner, "model_fields", found)[name]

    @classmethod
    def tailoring(cls) -> list[tuple[str, Mapping[str, Any]]]:
        """Those of all its classes, the most general first."""
        return [x for each in cls.__mro__[::-1] for x in vars(each).get("tailored", {}).items()]

    @classmethod
    def configured(
        cls,
        name: str,
        preset: str,
        settings: Mapping[str, Any] | None,
        steps: int | None = None,
        traits: Collection[str] = (),
    ) -> Self:
        if preset not in PRESETS:
            raise unknown_name("preset", preset, PRESETS)
        chosen = dict(settings or {})
        if steps is not None and str(chosen.setdefault("steps", steps)) != str(steps):
            raise OffrlError(f"steps is given twice: {steps} and {chosen['steps']}.")
        values = dict(cls.fast if preset == "fast" else {})
        for case, changes in cls.tailoring():
            if set(case.split()) <= {preset, *traits}:
                values |= changes
        try:
            return cls.model_validate(values | chosen, context=chosen)
        except ValidationError as error:
            raise invalid_values(f"{name} setting", error, cls.model_fields) from None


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


class Algorithm(Trainable):
    """An offline method.

    The training state is any pytree of arrays with an `actor` attribute, which is all that acting
    needs.
    """

    revision: ClassVar[int] = 1
    """Raised when a change in offrl alters the method's results, so that no study reuses them."""
    takes: ClassVar[frozenset[str]] = frozenset()
    """Whether it can take "discrete" actions, and "frames"."""

    picks_among_candidates: ClassVar[bool] = False
    """So that rounding can change a continuous action by much."""
    tailored: ClassVar[Tailoring] = {"fast logs": {"held_out": holdout.LOGS_SHARE}}

    held_out: HeldOut = "auto"
    """Kept from training: a share of episodes, or targets. Only 0 lets a follower see targets."""

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        """Per row, whether to learn from it. `rewards` are those of the chosen scheme."""
        return np.ones(data.steps, bool)

    def held_out_rows(self, data: Dataset) -> np.ndarray:
        """Per row, whether training must never see it."""
        share = 0 if isinstance(self.held_out, str) else self.held_out
        held = holdout.spread_episodes(data, share)
        held[list(data.origin.targets)] = True
        if self.held_out == "targets" or (self.aim == "example" and self.held_out != 0):
            held[holdout.target_episodes(data)] = True
        return data.per_row(holdout.with_copies(data, held) if held.any() else held)

    def inputs(self, spec: Spec) -> Inputs:
        return spec.observation_size

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        """What rewards are divided by, in training and in acting."""
        return 1.0

    @property
    def history(self) -> int:
        """How many steps `act` is shown."""
        return 1

    @property
    def needs_episodes(self) -> bool:
        """Whether it goes by returns or histories, which single transitions do not have."""
        return self.aim is not None or self.history > 1

    @property
    def steps_ahead(self) -> int:
        """How many of an example's later steps `act` is shown."""
        return 0

    @property
    def aim(self) -> Literal["return", "goal", "example"] | None:
        """What the policy is told to achieve when an episode starts."""
        return None

    @property
    def acts_by_chance(self) -> bool:
        """Whether a discrete action is drawn by its score, rather than the highest taken."""
        return False

    def fresh_memory(self, actor: Any, count: int) -> Any:
        """What `act` carries from step to step, at the start of `count` episodes."""
        return None

    def act(
        self, actor: Any, windows: Windows, memory: Any
    ) -> tuple[Float[Array, "batch action"], Any]:
        """For each window's last step, the action in [-1, 1] or a score for each discrete one.

        Also the memory for the next step.
        """
        return actor(windows.observations[:, -1]), memory


class Versatile(Algorithm):
    """A method that also takes discrete actions and frames."""

    takes: ClassVar[frozenset[str]] = frozenset({"discrete", "frames"})
    tailored: ClassVar[Tailoring] = {
        "fast frames": {"steps": 6000, "batch_size": 64, "channels": (16, 32, 32)}
    }

    frame_stack: Count = 4
    """Frames: how many make one observation."""
    channels: Annotated[Sizes, Field(min_length=3, max_length=3)] = (32, 64, 64)
    """Frames: the channels of the three convolutions."""

    def inputs(self, spec: Spec) -> Inputs:
        if spec.frame_shape:
            return Frames(spec.frame_shape, self.frame_stack, self.channels)
        return spec.observation_size
