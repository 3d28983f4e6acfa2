"""What every method provides. A method knows no files, environments or progress bars."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offrl.data.buffer import Buffer, Windows
from offrl.data.dataset import Dataset
from offrl.errors import OffrlError, invalid_values, unknown_name

PRESETS = ("fast", "paper")
Metrics = dict[str, Array]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def as_list(value: Any) -> Any:
    """A list of whole numbers may also be written 256,256, and a list of one as 256."""
    if isinstance(value, str):
        return [part for part in value.strip("[]() ").split(",") if part]
    return [value] if isinstance(value, int) else value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0, lt=2**31)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
Share = Annotated[Positive, Field(le=1)]
BelowOne = Annotated[NonNegative, Field(lt=1)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1)]


@dataclass(frozen=True)
class Spec:
    """What `init` may know of the data, in the networks' units."""

    observation_size: int
    action_size: int
    horizon: int = 1
    """The longest episode's length."""
    reward_mean: float = 0.0
    terminal_share: float = 0.0
    binary_returns: bool = False
    """Every return-to-go is 0 or 1."""
    columns: tuple[int, ...] = ()
    """Which of the data's observation columns the networks see."""


class Settings(BaseModel):
    """Checked, hashable settings. Fields default to the published values, the `paper` preset."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    fast: ClassVar[Mapping[str, Any]] = {}
    """The settings in which the `fast` preset differs."""

    @classmethod
    def configured(
        cls, name: str, preset: str, settings: Mapping[str, Any] | None, steps: int | None = None
    ) -> Self:
        if preset not in PRESETS:
            raise unknown_name("preset", preset, PRESETS)
        chosen = dict(settings or {})
        if steps is not None and str(chosen.setdefault("steps", steps)) != str(steps):
            raise OffrlError(f"steps is given twice: {steps} and {chosen['steps']}.")
        try:
            return cls(**{**(cls.fast if preset == "fast" else {}), **chosen})
        except ValidationError as error:
            raise invalid_values(f"{name} setting", error, cls.model_fields) from None


class Algorithm(Settings, ABC):
    """A method's settings, and pure functions of them.

    The training state is any pytree of arrays with an `actor` attribute, which is all that acting
    needs.
    """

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

    def eligible_rows(self, data: Dataset, rewards: np.ndarray) -> np.ndarray:
        """Per row, whether to learn from it. `rewards` are those of the chosen scheme."""
        return np.ones(data.steps, bool)

    def reward_unit(self, data: Dataset, rewards: np.ndarray, binary: bool) -> float:
        """What rewards are divided by, in training and in acting."""
        return 1.0

    @property
    def history(self) -> int:
        """How many steps `act` is shown."""
        return 1

    @property
    def aim(self) -> Literal["return", "goal"] | None:
        """What the policy is told to achieve when an episode starts."""
        return None

    def fresh_memory(self, actor: Any, count: int) -> Any:
        """What `act` carries from step to step, at the start of `count` episodes."""
        return None

    def act(
        self, actor: Any, windows: Windows, memory: Any
    ) -> tuple[Float[Array, "batch action"], Any]:
        """The action in [-1, 1] for each window's last step, and the memory for the next."""
        return actor(windows.observations[:, -1]), memory
