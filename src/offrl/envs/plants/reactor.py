"""A steam-heated reactor, which earns most when it runs as hot as is allowed."""

from collections.abc import Sequence
from typing import Any, ClassVar, final

import numpy as np

from offrl.envs.plants.base import Change, Control, Plant


@final
class Reactor(Plant):
    """The steam takes 6 minutes to reach a jacket whose temperature is not measured.

    Heat speeds up the reaction, which gives off heat itself. Steam has a changing price.
    """

    sensors: ClassVar = ("temp", "conversion", "feed", "feed_temp", "price")
    actuators: ClassVar = ("valve",)
    declared: ClassVar = {
        "disturbances": ["feed", "feed_temp", "price"],
        "limit": ["temp <= 85"],
        "max_move": {"valve": 5.0},
    }
    minutes: ClassVar = 1
    resting: ClassVar = (62.0,)
    tuned: ClassVar = (83.6, 85.8, 0.0374, 3.53, 0.267, 5.62, 0.561, 3.56, 1.09, 1.82, 0.0726)
    reference_rewards: ClassVar = (3.870, 4.411)

    def start(self) -> None:
        self.temp, self.jacket, self.conversion = 74 + self.noise(2), 92.0, 0.6
        self.feed, self.feed_temp = 10 + self.noise(0.8), 40 + self.noise(4)
        self.price, self.fouling = 50 + self.noise(15), self.noise(0.06)

    def advance(self) -> None:
        steam = (self.sent[6][0] / 100) ** 1.25
        reaction = 0.12 * np.exp((self.temp - 80) / 22) * (1 - self.conversion)
        heating = 0.035 * (self.jacket - self.temp) + 10 * reaction - self.fouling
        cooling = 0.003 * self.feed * (self.temp - self.feed_temp)
        self.temp = self.temp + heating - cooling + self.noise(0.04)
        self.conversion = self.conversion + reaction - 0.006 * self.feed * self.conversion
        self.jacket = self.jacket + (20 + 130 * steam - self.jacket) / 8
        self.feed = self.wandered(self.feed, 10, 0.8, 120)
        self.feed_temp = self.wandered(self.feed_temp, 40, 4, 300)
        self.price = self.wandered(self.price, 50, 15, 400)
        self.fouling = self.wandered(self.fouling, 0, 0.06, 200)

    def read(self) -> Sequence[Any]:
        measured = self.temp + self.noise(0.12), self.conversion + self.noise(0.004)
        return *measured, self.feed, self.feed_temp, self.price

    def earned(self, readings: np.ndarray, actions: np.ndarray) -> Any:
        _, conversion, feed, _, price = readings
        return feed * conversion - 0.0007 * price * actions[0]

    def conventional(self) -> Control:
        aims, tests = self.held(66, 83, 240), self.held(-2.5, 2.5, 8)
        error_change, test_change = Change(), Change()

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            error = next(aims) - readings[0]
            return last + 1.2 * error_change(error) + 0.05 * error + test_change(next(tests))

        return control

    def reference(self, parameters: Any) -> Control:
        """PID with feedforward and dead-time compensation, whose set point heeds the price."""
        hottest, dear, retreat, gain, reset, lead, rate, by_feed, by_chill, relief, fade = (
            parameters
        )
        smooth, slope, forward, pending = Change(rate), Change(rate), Change(), Change(fade)

        def control(readings: np.ndarray, last: np.ndarray) -> Any:
            temp, _, feed, feed_temp, price = readings
            aim = hottest - retreat * np.maximum(price * 10 / feed - dear, 0)
            rising = smooth(temp)
            feedback = reset * (aim - temp) - gain * (rising + lead * slope(rising))
            ahead = forward(by_feed * feed - by_chill * feed_temp)
            return last + feedback + ahead - relief * pending(last[0])

        return control
