"""What every method provides. A method knows no files, environments or progress bars."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offrl.data.buffer import Buffer, Windows
from offrl.data.dataset import Dataset
from offrl.errors import invalid_values

Metrics = dict[str, Array]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _as_sizes(value: Any) -> Any:
    """Layer sizes may also be written 256,256, and one layer as 256."""
    if isinstance(value, str):
        return value.strip("[]() ").split(",")
    return [value] if isinstance(value, int) else value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0, lt=2**31)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
Share = Annotated[Positive, Field(le=1)]
BelowOne = Annotated[NonNegative, Field(lt=1)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_as_sizes), Field(min_length=1)]


@dataclass(frozen=True)
class Spec:
    """What `init` may know of the data, in the networks' units."""

    observation_size: int
    action_size: int
    horizon: int = 1
    """The longest episode's length."""
    reward_mean: float = 0.0
    terminal_share: float = 0.0


class Algorithm(BaseModel, ABC):
    """A method's settings, and pure functions of them.

    Fields default to the published values, which are the `paper` preset. The training state is
    any pytree of arrays with an `actor` attribute, which is all that acting needs.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    fast: ClassVar[Mapping[str, Any]] = {}
    """The settings in which the `fast` preset differs."""
    conditions_on_return: ClassVar[bool] = False

    steps: Count = 1_000_000
    """Gradient updates."""
    batch_size: Count = 256
    """Examples per update."""

    @classmethod
    def configured(cls, name: str, preset: str, settings: Mapping[str, Any]) -> Self:
        try:
            return cls(**{**(cls.fast if preset == "fast" else {}), **settings})
        except ValidationError as error:
            raise invalid_values(f"{name} setting", error, cls.model_fields) from None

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

    def act(self, actor: Any, windows: Windows) -> Float[Array, "batch action"]:
        """The action in [-1, 1] for each window's last step."""
        return actor(windows.observations[:, -1])
