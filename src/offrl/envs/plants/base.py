"""What the plants share. Each simulates any number of copies of itself at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

if TYPE_CHECKING:
    import polars as pl

Control = Callable[[np.ndarray, np.ndarray], Any]
"""From the readings and the last actions to the next actions. Copies are on the last axis."""
LOGGED_STEPS = 50_000


class Step(NamedTuple):
    readings: np.ndarray
    actions: np.ndarray
    reward: np.ndarray


class Plant(gym.Env, ABC):
    """Actions run from 0 to 100. A step's reward is for its readings and its actions."""

    sensors: ClassVar[tuple[str, ...]]
    actuators: ClassVar[tuple[str, ...]]
    declared: ClassVar[dict[str, Any]]
    """The `disturbances`, `limit` and `max_move` that its logs are imported with."""
    minutes: ClassVar[int]
    """Between readings."""
    resting: ClassVar[tuple[float, ...]]
    """The actions before the first step."""
    tuned: ClassVar[tuple[float, ...]]
    """The reference controller's parameters, from benchmarks/plant_references.py."""
    reference_rewards: ClassVar[tuple[float, float]]
    """Per step, of the conventional controller and of the reference."""

    def __init__(self, copies: int | None = None) -> None:
        self.shape = () if copies is None else (copies,)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.sensors),), np.float64)
        self.action_space = gym.spaces.Box(0, 100, (len(self.actuators),), np.float64)

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def advance(self) -> None:
        """One step, after the newest actions have joined `sent`."""

    @abstractmethod
    def read(self) -> Sequence[Any]: ...

    @abstractmethod
    def earned(self, readings: np.ndarray, actions: np.ndarray) -> Any: ...

    @abstractmethod
    def conventional(self) -> Control:
        """The logged controller, with its operators' set points and a small test signal."""

    @abstractmethod
    def reference(self, parameters: Any) -> Control:
        """A controller that was designed with knowledge of the plant, and tuned on it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.operators = self.np_random.spawn(1)[0]  # apart, so all controllers meet the same luck
        self.sent = [np.multiply.outer(self.resting, np.ones(self.shape))] * 20
        self.start()
        self.readings = np.array(self.read())
        return self.readings.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict]:
        self.sent = [np.reshape(action, self.sent[0].shape).clip(0, 100), *self.sent[:-1]]
        reward = self.earned(self.readings, self.sent[0])
        self.advance()
        self.readings = np.array(self.read())
        return self.readings.copy(), reward, False, False, {}

    def noise(self, size: float) -> Any:
        return self.np_random.normal(0, size, self.shape)

    def wandered(self, value: Any, mean: float, spread: float, steps: float) -> Any:
        """A step of a disturbance that keeps near `mean`, and forgets itself in `steps`."""
        return value + (mean - value) / steps + self.noise(spread * (2 / steps) ** 0.5)

    def held(self, low: float, high: float, steps: float) -> Iterator[Any]:
        """An operator's random choices, each of which stands for about `steps`."""
        value = self.operators.uniform(low, high, self.shape)
        while True:
            changes = self.operators.random(self.shape) < 1 / steps
            yield (value := np.where(changes, self.operators.uniform(low, high, self.shape), value))

    def run(self, control: Control, steps: int) -> Iterator[Step]:
        """Under `control`, whose moves are cut to `max_move`."""
        most = np.multiply.outer([*self.declared["max_move"].values()], np.ones(self.shape))
        for _ in range(steps):
            readings, last = self.readings, self.sent[0]
            wanted = np.reshape(control(readings, last), last.shape)
            reward = self.step(wanted.clip(last - most, last + most))[1]
            yield Step(readings, self.sent[0], reward)

    @classmethod
    def log(cls, steps: int = LOGGED_STEPS, seed: int = 0) -> "pl.DataFrame":
        """A historian's table of one unbroken run under the conventional controller."""
        import polars as pl

        (plant := cls()).reset(seed=seed)
        rows = np.array([np.hstack(step) for step in plant.run(plant.conventional(), steps)])
        table = pl.DataFrame(rows.round(3), [*cls.sensors, *cls.actuators, "profit"], orient="row")
        first, pace = datetime(2026, 1, 1), timedelta(minutes=cls.minutes)
        times = pl.datetime_range(first, first + (steps - 1) * pace, pace, eager=True)
        return table.insert_column(0, times.alias("time"))


class Change:
    """Gives how far a signal has moved since the last call, once it is smoothed."""

    def __init__(self, rate: Any = 1.0) -> None:
        self.rate, self.value = rate, None

    def __call__(self, signal: Any) -> Any:
        before = signal if self.value is None else self.value
        self.value = before + self.rate * (signal - before)
        return self.value - before
