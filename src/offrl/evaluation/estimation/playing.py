"""A policy's episodes in the learned models, under the luck that logged episodes had.

Each starts where a logged one did and meets that episode's disturbances and residuals, so the two
differ only by what the policy did.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offrl.data import streams
from offrl.data.columns import flatten
from offrl.data.dataset import UNKNOWN, Dataset
from offrl.data.scaling import Scaling
from offrl.evaluation.estimation.horizons import Horizon
from offrl.evaluation.estimation.network_worlds import NetworkWorlds
from offrl.evaluation.estimation.plant_worlds import PlantWorlds
from offrl.evaluation.estimation.replaying import episodes_of, within_moves
from offrl.evaluation.estimation.support import Support
from offrl.evaluation.estimation.trajectories import Branch, Starts, Trajectories
from offrl.policy.functions import Function
from offrl.policy.trained import Policy

LONGEST_BRANCH = 20


@dataclass(frozen=True, eq=False)
class Simulator:
    logs: Dataset
    scaling: Scaling
    worlds: NetworkWorlds | PlantWorlds
    support: Support
    horizon: Horizon

    @cached_property
    def _whole_columns(self) -> np.ndarray:
        return np.flatnonzero((flatten(self.logs.states) % 1 == 0).all(0))

    @cached_property
    def can_end(self) -> bool:
        return bool((self.logs.terminals & ~self.horizon.closing_rows(self.logs)).any())

    def starts(self, episodes: np.ndarray) -> Starts:
        """By error level, world and episode. An episode that recurs gets other luck.

        Where the logs show no time limit, it goes on for twice as long as the longest.
        """
        horizons, levels = self.horizon.per_episode(self.logs), self.worlds.error_levels
        horizons *= 1 + (self.horizon.is_open & (horizons == self.horizon.steps))
        level, worlds, places = np.indices((len(levels), self.worlds.count, len(episodes))).reshape(
            3, -1
        )
        rows, again = self.logs.offsets[episodes[places]], places // len(set(episodes))
        luck = rows + again * (self.logs.steps // (again.max() + 1) + 37)
        return Starts(rows, horizons[episodes[places]], luck, worlds, np.array(levels, "f")[level])

    def play(
        self, policy: Policy | Function, starts: Starts, branch: Branch | None = None
    ) -> Trajectories:
        logs, scaling, inputs = self.logs, self.scaling, len(self.scaling.columns)
        actors, raw = episodes_of(policy, logs, len(starts.rows)), logs.states[starts.rows]
        raw, here = flatten(raw).astype(float), self.worlds.start(starts.rows)
        states, steps, applied = [here[:, :inputs]], [], streams.last_actions(logs)[starts.rows]
        alive, rewards = np.ones(len(raw)), np.zeros(len(raw))
        for step in range(min(starts.horizons.max(), LONGEST_BRANCH if branch else 2**31)):
            seen = scaling.decode_observations(states[-1], raw) if step else raw
            if not isinstance(policy, Policy):  # it may test a flag or a count for equality
                seen[:, self._whole_columns] = seen[:, self._whole_columns].round()
            actions = within_moves(actors.act(seen, rewards, applied), applied, logs)
            actions = logs.actions[starts.rows] if branch and step == 0 else actions
            taken, rows = scaling.encode_actions(actions), (starts.rows + step) % logs.steps
            logged = np.where(logs.next_rows[rows] == UNKNOWN, rows, logs.next_rows[rows])
            here, rewards, ending = self.worlds.step(here, taken, logged, starts, step, branch)
            alive, applied = alive * (step < starts.horizons), flatten(actions).astype(float)
            states.append(here[:, :inputs].copy())
            steps.append((taken, rewards, alive))
            if branch and step == 0:
                ending = np.random.default_rng(branch.seed).random(len(raw)) < ending
            alive = alive * (1 - self.can_end * ending)
            if alive.max() < 1e-3:
                break
        return Trajectories(np.array(states), *map(np.array, zip(*steps, strict=True)))
