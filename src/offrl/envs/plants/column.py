"""A distillation column, whose two valves each move both of its products."""

from collections.abc import Sequence
from typing import Any, ClassVar, final

import numpy as np

from offrl.envs.plants.base import Change, Control, Plant

# By product, then by reflux, steam and feed. An impurity's logarithm has a first-order lag.
GAINS = ((-0.045, 0.035, 0.012), (0.025, -0.055, 0.03))
LAGS = ((14, 18, 12), (10, 12, 10))
DEAD_TIMES = ((3, 6, 7), (9, 4, 3))


@final
class Column(Plant):
    """The top product's impurity should meet a `target` that the orders set.

    The bottom product's only has to stay within its limit, so all steam beyond that is wasted.
    """

    sensors: ClassVar = ("top", "bottom", "feed", "target")
    actuators: ClassVar = ("reflux", "steam")
    declared: ClassVar = {
        "disturbances": ["feed", "target"],
        "limit": ["bottom <= 4"],
        "max_move": {"reflux": 4.0, "steam": 3.0},
    }
    minutes: ClassVar = 2
    resting: ClassVar = (50.0, 50.0)
    tuned: ClassVar = (
        *(3.69, 0.123, -0.338, 0.727, 0.0461, 30.7, 4.53, 29.3, 4.67),
        *(9.79, 2.55, -1.45, 2.44, 0.55, 0.755, 11.8, -8.2, 1.39),
    )
    reference_rewards: ClassVar = (-2.123, -1.338)

    def start(self) -> None:
        self.parts = np.zeros((2, 3, *self.shape))
        self.feeds, self.richness = [50 + self.noise(5)] * 8, self.noise(0.06)
        self.target = self.np_random.uniform(1.4, 2.8, self.shape)

    def advance(self) -> None:
        for product, cause in np.ndindex(2, 3):
            late = DEAD_TIMES[product][cause]
            push = (self.feeds[late] if cause == 2 else self.sent[late][cause]) - 50
            wanted = GAINS[product][cause] * push
            self.parts[product, cause] += (wanted - self.parts[product, cause]) / LAGS[product][
                cause
            ]
        self.feeds = [self.wandered(self.feeds[0], 50, 5, 100), *self.feeds[:-1]]
        self.richness = self.wandered(self.richness, 0, 0.06, 150)
        order = self.np_random.uniform(1.4, 2.8, self.shape)
        self.target = np.where(self.np_random.random(self.shape) < 1 / 150, order, self.target)

    def read(self) -> Sequence[Any]:
        top, bottom = self.parts.sum(1)
        top = 2 * np.exp(top - self.richness + self.noise(0.008))
        bottom = 2.4 * np.exp(bottom + self.richness + self.noise(0.008))
        return top, bottom, self.feeds[0], self.target

    def earned(self, readings: np.ndarray, actions: np.ndarray) -> Any:
        return -3 * abs(readings[0] - readings[3]) - 0.03 * actions[1]

    def conventional(self) -> Control:
        aims, tests = self.held(1.6, 3.6, 300), [self.held(-1.5, 1.5, 10) for _ in range(2)]
        error_change, test_change = Change(), Change()

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            errors = np.array([readings[0] - readings[3], readings[1] - next(aims)])
            testing = test_change(np.array([next(each) for each in tests]))
            return last + 3 * error_change(errors) + 0.18 * errors + testing

        return control

    def reference(self, parameters: Any) -> Control:
        """Multivariable PI on the logarithms, with feedforward and dead-time compensation."""
        aim, *rest = parameters
        fades, reliefs = np.array(rest[0:4:2]), np.array(rest[1:4:2])
        own, cross = np.array(rest[4:8]), np.array(rest[8:12])
        by_feed, by_target, rate = np.array(rest[12:14]), np.array(rest[14:16]), rest[16]
        smooth, pending, feed_change, target_change = (
            Change(rate),
            Change(fades),
            Change(),
            Change(),
        )

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            logs, target = np.log(readings[:2]), np.log(readings[3])
            errors, rising = logs - np.array([target, np.log(aim) + 0 * target]), smooth(logs)
            feedback = own[::2] * rising + own[1::2] * errors
            feedback += cross[::2] * rising[::-1] + cross[1::2] * errors[::-1]
            ahead = by_feed * feed_change(readings[2]) - by_target * target_change(target)
            return last + feedback + ahead - reliefs * pending(last)

        return control
