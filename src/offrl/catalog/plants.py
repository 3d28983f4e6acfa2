"""The built-in plants' logs, as `offrl import` would make them of their historians' tables."""

from dataclasses import replace
from typing import Any

from offrl.data.dataset import Dataset
from offrl.envs.plants import PLANTS
from offrl.envs.task import standard_task

NAMES = {f"{name}-pi": plant for name, plant in PLANTS.items()}


def logs_of(name: str, steps: int) -> Dataset:
    from offrl.data.importing import import_table  # not above, since Polars is slow to load

    plant = NAMES[name]
    task = standard_task(f"offrl/{plant.__name__}-v0")
    roles: Any = {"observations": plant.sensors, "actions": plant.actuators, "reward": "profit"}
    data = import_table(
        plant.log(steps), time="time", no_hidden_causes=True, **roles, **plant.declared
    )
    low, high = (reward * (task.max_episode_steps or 1) for reward in plant.reference_rewards)
    origin = replace(
        data.origin,
        name=name,
        env=task.env,
        describes_env=True,
        reference_returns=(low, high),
        reference_source="the logged controller and a tuned reference",
    )
    return replace(data, origin=origin, notes=())
