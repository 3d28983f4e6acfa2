"""A water tower, which is cheapest to fill when electricity is."""

from collections.abc import Sequence
from typing import Any, ClassVar, final

import numpy as np

from offrl.envs.plants.base import Change, Control, Plant


@final
class Tower(Plant):
    """Water takes an hour to arrive from the pump. The level integrates it, and never settles.

    Demand and the price follow the time of day, and a leak that nobody measures comes and goes.
    """

    sensors: ClassVar = ("level", "demand", "price", "hour")
    actuators: ClassVar = ("pump",)
    declared: ClassVar = {
        "disturbances": ["demand", "price", "hour"],
        "limit": ["level >= 25", "level <= 90"],
        "max_move": {"pump": 10.0},
    }
    minutes: ClassVar = 15
    resting: ClassVar = (48.0,)
    tuned: ClassVar = (
        62.8,
        0.585,
        0.01,
        36.5,
        0.447,
        0.304,
        21.1,
        9.33,
        2.92,
        -22.5,
        -9.93,
        -0.873,
        4.63,
        24.0,
    )
    reference_rewards: ClassVar = (-3.181, -2.722)

    def start(self) -> None:
        self.level, self.hour = 60 + self.noise(4), self.np_random.integers(96, size=self.shape) / 4
        self.thirst, self.market, self.leak = self.noise(4), self.noise(12), self.noise(1.5)

    @property
    def demand(self) -> Any:
        day = np.pi * self.hour / 12
        return 45 - 12 * np.cos(day - 0.5) - 6 * np.cos(2 * day - 0.6) + self.thirst

    def advance(self) -> None:
        inflow = self.sent[4][0] * (1.12 - 0.002 * self.level)
        change = 0.08 * (inflow - self.demand - self.leak) + self.noise(0.08)
        self.level, self.hour = np.clip(self.level + change, 0, 100), (self.hour + 0.25) % 24
        self.thirst = self.wandered(self.thirst, 0, 4, 16)
        self.market = self.wandered(self.market, 0, 12, 24)
        self.leak = self.wandered(self.leak, 0, 1.5, 150)

    def read(self) -> Sequence[Any]:
        tariff = 80 - 30 * np.cos(np.pi * (self.hour - 4) / 12) + 25 * (abs(self.hour - 19) < 2)
        return self.level + self.noise(0.25), self.demand, tariff + self.market, self.hour

    def earned(self, readings: np.ndarray, actions: np.ndarray) -> Any:
        speed = actions[0] / 100
        return -readings[2] * (0.06 * speed + 0.04 * speed**2)

    def conventional(self) -> Control:
        aims, tests = self.held(38, 78, 150), self.held(-6, 6, 4)
        error_change, test_change = Change(), Change()

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            error = next(aims) - readings[0]
            return last + 1.2 * error_change(error) + 0.02 * error + test_change(next(tests))

        return control

    def reference(self, parameters: Any) -> Control:
        """A daily schedule, corrected for the price, the demand and the level that is coming."""
        middle, gain, fade, base, by_price, by_demand, *waves, wall, room = parameters
        usual_price = Change(fade)

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            level, demand, price, hour = readings
            coming = level + 0.08 * (np.sum(self.sent[:4], 0)[0] - 4 * demand)
            angles = np.multiply.outer([1, 2, 3], np.pi * hour / 12)
            terms = zip(waves, [*np.sin(angles), *np.cos(angles)], strict=True)
            usual_price(price)
            planned = base + sum(size * wave for size, wave in terms) + by_demand * (demand - 45)
            wanted = planned - by_price * (price - usual_price.value) - gain * (coming - middle)
            least, most = demand + wall * (50 - room - coming), demand + wall * (65 + room - coming)
            return np.minimum(np.maximum(wanted, least), most)

        return control
