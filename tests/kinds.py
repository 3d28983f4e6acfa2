"""Small tasks with words, switches and masks, each with a known best policy, and their logs."""

from functools import cache

import gymnasium as gym
import numpy as np
import polars as pl
from gymnasium import spaces

BEST_MODE = {"rain": "eco", "sun": "boost", "snow": "off"}
ROOM = {"observations": "temp,weather", "actions": "fan,pump,mode", "reward": "r", "episode": "day"}
BEST_SETTINGS = np.array([[0, 3], [2, 0], [1, 1], [2, 2], [0, 1], [1, 3]])
OFFERS = {"observations": "age,segment", "actions": "offer", "reward": "paid", "terminal": "1"}


class Room(gym.Env):
    """A fan brings the temperature to 0. The right pump and mode for the weather each pay 1."""

    observation_space = spaces.Dict(temp=spaces.Box(-9, 9, ()), weather=spaces.Text(5))
    action_space = spaces.Dict(
        mode=spaces.Text(5), fan=spaces.Box(-1, 1, ()), pump=spaces.Discrete(2)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = {"temp": self.np_random.uniform(-1, 1), "weather": self._any_weather()}
        return self.now, {}

    def step(self, action):
        temp, weather = self.now["temp"] + 0.5 * float(action["fan"]), self.now["weather"]
        paid = int(action["pump"] == (weather == "sun")) + (action["mode"] == BEST_MODE[weather])
        weather = self._any_weather() if self.np_random.random() < 0.3 else weather
        self.now = {"temp": temp, "weather": weather}
        return self.now, paid - abs(temp), False, False, {}

    def _any_weather(self):
        return str(self.np_random.choice(list(BEST_MODE)))


class Panel(gym.Env):
    """Each of two dials pays 1 at its setting for the present one of six states."""

    observation_space, action_space = spaces.Discrete(6), spaces.MultiDiscrete([3, 4])
    best = BEST_SETTINGS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(6))
        return self.state, {}

    def step(self, action):
        assert action in self.action_space
        paid, self.state = (action == self.best[self.state]).sum(), int(self.np_random.integers(6))
        return self.state, float(paid), False, False, {}


class Switchboard(Panel):
    action_space, best = spaces.MultiBinary(2), BEST_SETTINGS % 2


class Lottery(gym.Env):
    """Take 1 and stop, or go on to a prize of 3 that may be taken one time in ten: worth 0.3."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.int8([1, 1, 0])
        self.has_gone_on = False
        return np.float32([0]), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "not allowed"
        paid = 3.0 * (action == 2) if self.has_gone_on else float(action == 0)
        is_over, self.has_gone_on = self.has_gone_on or action == 0, True
        self.mask = np.int8([1, 1, self.np_random.random() < 0.1])
        return np.float32([1]), paid, bool(is_over), False, {"action_mask": self.mask}


for kind in (Room, Panel, Switchboard, Lottery):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=10)


@cache
def room_log(days=300):
    """A careful day does each thing right four times in five. The best policy earns about 19.9."""
    env, random, rows = gym.make("Room-v0", disable_env_checker=True), np.random.default_rng(0), []
    for day in range(days):
        seen, care = env.reset(seed=day)[0], 0.8 * (day % 3 == 0)
        for _ in range(10):
            fan, pump, mode = random.random(3) < care
            aim = -2 * seen["temp"] if fan or care else 1 - seen["temp"]
            action = {
                "fan": float(np.clip(aim + random.normal(0, 0.3), -1, 1)),
                "pump": int(seen["weather"] == "sun" if pump else random.random() < 0.3),
                "mode": BEST_MODE[seen["weather"]]
                if mode
                else str(random.choice(["eco", "boost", "off"], p=[0.15, 0.15, 0.7])),
            }
            reached, reward, *_ = env.step(action)
            rows.append({"day": day, **seen, **action, "r": reward})
            seen = reached
    return pl.DataFrame(rows)


@cache
def logged(name, episodes=300):
    """Arrays in which a third of the episodes mostly act best, and the rest at random."""
    env, random, rows = gym.make(f"{name}-v0"), np.random.default_rng(0), []
    env.action_space.seed(0)
    for number in range(episodes):
        (seen, info), is_over = env.reset(seed=number), False
        while not is_over:
            mask = info.get("action_mask")
            action = env.action_space.sample(mask)
            if mask is None and number % 3 == 0 and random.random() < 0.8:
                action = env.unwrapped.best[seen]
            elif mask is not None and not seen[0]:
                action = int(random.random() < 0.7)  # the worse one, mostly
            reached, reward, *flags, info = env.step(action)
            rows.append((seen, action, reward, *flags, mask))
            seen, is_over = reached, any(flags)
    keys = "observations", "actions", "rewards", "terminals", "timeouts", "action_masks"
    columns = zip(keys, zip(*rows, strict=True), strict=True)
    return {key: np.array(column) for key, column in columns if column[0] is not None}


def offer_value(age, segment, offer):
    """The gamble sometimes pays most, but never on average."""
    by_offer = [0.5 + 0.4 * age, 0.5 + 0.3 * (np.asarray(segment) == "new"), 0.3 + 0 * age]
    return np.select([np.asarray(offer) == x for x in ("call", "mail", "gamble")], by_offer)


@cache
def offer_log(rows):
    """A bandit log, whose controller prefers to call the young, which is wrong."""
    random = np.random.default_rng(0)
    age, segment = random.uniform(-1, 1, rows), random.choice(["new", "loyal", "lapsed"], rows)
    draw = random.random(rows)
    offer = np.where(draw < 0.2, "gamble", np.where(draw < 0.6 - 0.2 * age, "call", "mail"))
    paid = offer_value(age, segment, offer) + random.normal(0, np.where(offer == "gamble", 1, 0.3))
    return pl.DataFrame({"age": age, "segment": segment, "offer": offer, "paid": paid})
