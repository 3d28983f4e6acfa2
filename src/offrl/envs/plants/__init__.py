"""Small industrial plants that never stop, with dead time, noise, disturbances and limits."""

from offrl.envs.plants.column import Column
from offrl.envs.plants.reactor import Reactor
from offrl.envs.plants.tower import Tower

PLANTS = {"reactor": Reactor, "tower": Tower, "column": Column}
__all__ = ["PLANTS", "Column", "Reactor", "Tower"]
