"""Training the behaviour agent, in rounds that each end with a snapshot and a checkpoint.

A round begins by resetting every environment from the seed and the round's number. No simulator
state needs saving, and a resumed agent is the same as an unbroken one.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from offrl.algorithms.base import Spec
from offrl.algorithms.value.sac import SAC, State
from offrl.collection.snapshot import Snapshot, as_vector, in_limits
from offrl.data.replay import Experience, Replay
from offrl.envs.making import as_reward, make_env
from offrl.envs.task import Task
from offrl.nets.layers import MLP
from offrl.runtime.storage import Arrays, named_arrays, read_arrays, restore, write_arrays
from offrl.training.loop import LONGEST_CALL, checked_means, initial_state, run_updates

ENVIRONMENTS = 8
"""Stepped together, with one update per joint step."""
SHORTEST_ROUND = 200
REPLAY_STEPS = 400_000


@dataclass(frozen=True)
class AgentFolder:
    path: Path

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def experience_file(self, number: int) -> Path:
        return self.path / f"experience-{number:05}.safetensors"

    def snapshot_file(self, number: int) -> Path:
        return self.path / f"snapshot-{number:05}.safetensors"


def train_agent(
    agent: SAC, task: Task, seed: int, folder: AgentFolder, on_step: Callable[[int], None]
) -> list[Path]:
    """Train for at least `agent.steps` environment steps; return the snapshots, oldest first."""
    assert task.max_episode_steps is not None
    # Every environment's first episode fits in a round, which makes their mean return unbiased.
    length = LONGEST_CALL * math.ceil(max(SHORTEST_ROUND, task.max_episode_steps) / LONGEST_CALL)
    rounds = max(2, math.ceil(agent.steps / (length * ENVIRONMENTS)))  # the first does not train
    kept = max(2, REPLAY_STEPS // (length * ENVIRONMENTS))
    folder.path.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(task)) for _ in range(ENVIRONMENTS)]
        spec = Spec(
            gym.spaces.flatdim(envs[0].observation_space), envs[0].action_space.sample().size
        )
        state, done = initial_state(agent, spec, seed), 0
        replay = Replay.empty(kept * length, _Round(envs, seed, 0).play(None, 1))
        moments: Arrays = {}
        if folder.checkpoint_file.exists():
            state, replay, moments, done = _resume(state, replay, folder, kept, length)

        for number in range(done, rounds):
            current, played = _Round(envs, seed, number), []
            for start in range(number * length, (number + 1) * length, LONGEST_CALL):
                # The first round acts at random, to measure the scales and fill the replay.
                played.append(
                    current.play(_snapshot(state, replay) if number else None, LONGEST_CALL)
                )
                played[-1].ends[-1] |= (start + LONGEST_CALL) % length == 0
                replay = replay.add(played[-1])
                if number:
                    call = start, LONGEST_CALL
                    state, series = run_updates(agent, 0, {}, state, replay, seed, *call)
                    checked_means(jax.device_get(series), *call)
                on_step((start + LONGEST_CALL) * ENVIRONMENTS)

            experience = Experience(*map(np.concatenate, zip(*played, strict=True)))
            about = {
                "env": task.env,
                "steps": (number + 1) * length * ENVIRONMENTS,
                "round_return": _first_episodes_return(experience),
            }
            Snapshot(_snapshot(state, replay).arrays, about).save(folder.snapshot_file(number))
            moments = _accumulated(moments, experience)
            replay = _rescaled(replay, moments)
            write_arrays(folder.experience_file(number), experience._asdict(), {})
            arrays = named_arrays(state, "state") | {f"moments.{k}": v for k, v in moments.items()}
            write_arrays(folder.checkpoint_file, arrays, {"rounds": number + 1})
            folder.experience_file(number - kept).unlink(missing_ok=True)
    return [folder.snapshot_file(number) for number in range(rounds)]


class _Round:
    def __init__(self, envs: list[gym.Env], seed: int, number: int) -> None:
        self.envs, self.random = envs, np.random.default_rng([seed, number])
        self.observations = [self._reset(env) for env in envs]

    def _reset(self, env: gym.Env) -> np.ndarray:
        return as_vector(env, env.reset(seed=int(self.random.integers(2**31)))[0])

    def play(self, snapshot: Snapshot | None, steps: int) -> Experience:
        space: Any = self.envs[0].action_space
        rows = []
        for _ in range(steps):
            if snapshot:
                actions = snapshot.sample(np.array(self.observations), self.random)
            else:
                actions = self.random.uniform(-1, 1, (len(self.envs), space.low.size))
            for index, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
                reached, reward, terminated, truncated, _ = env.step(in_limits(action, space))
                reached, ended = as_vector(env, reached), terminated or truncated
                outcome = as_reward(reward), reached, terminated, ended
                rows.append((self.observations[index], action, *outcome))
                self.observations[index] = self._reset(env) if ended else reached
        types = (np.float32,) * 4 + (bool,) * 2
        columns = (
            np.array(column, kind)
            for column, kind in zip(zip(*rows, strict=True), types, strict=True)
        )
        return Experience(*(x.reshape(steps, len(self.envs), *x.shape[1:]) for x in columns))


def _snapshot(state: State, replay: Replay) -> Snapshot:
    arrays = {"mean": replay.mean, "deviation": replay.std}
    assert isinstance(state.actor.net, MLP)
    for number, layer in enumerate(state.actor.net.layers):
        arrays |= {f"weight.{number}": layer.weight, f"bias.{number}": layer.bias}
    return Snapshot({name: np.array(array) for name, array in arrays.items()}, {})


def _first_episodes_return(experience: Experience) -> float:
    in_first = experience.ends.cumsum(axis=0) == experience.ends
    return float(experience.rewards.sum(axis=0, where=in_first, dtype=np.float64).mean())


def _accumulated(moments: Arrays, experience: Experience) -> Arrays:
    """Sums over all observations so far. The reward's unit stays that of the first round."""
    seen = np.concatenate(experience.observations, dtype=np.float64)
    sums = {"count": np.array([len(seen)]), "sum": seen.sum(0), "squares": np.square(seen).sum(0)}
    unit = np.sqrt(np.square(experience.rewards, dtype=np.float64).mean()) or 1.0
    totals = {name: moments.get(name, 0) + value for name, value in sums.items()}
    return totals | {"reward_unit": moments.get("reward_unit", np.array([unit]))}


def _rescaled(replay: Replay, moments: Arrays) -> Replay:
    mean = moments["sum"] / moments["count"]
    deviation = np.sqrt(np.maximum(moments["squares"] / moments["count"] - mean**2, 0))
    # A column that has hardly moved yet may do so later, and must not swamp the rest then.
    deviation = np.where(deviation > 1e-4 * np.median(deviation), deviation, 1.0)
    return replay._replace(
        mean=jnp.asarray(mean, jnp.float32),
        std=jnp.asarray(deviation, jnp.float32),
        reward_unit=jnp.float32(moments["reward_unit"][0]),
    )


def _resume(
    fresh: State, replay: Replay, folder: AgentFolder, kept: int, length: int
) -> tuple[State, Replay, Arrays, int]:
    arrays, progress = read_arrays(folder.checkpoint_file)
    done, oldest = progress["rounds"], max(0, progress["rounds"] - kept)
    moments = {k.removeprefix("moments."): v for k, v in arrays.items() if k.startswith("moments.")}
    replay = replay._replace(written=jnp.int32(oldest * length))
    for number in range(oldest, done):
        replay = replay.add(Experience(**read_arrays(folder.experience_file(number))[0]))
    return restore(fresh, arrays, "state"), _rescaled(replay, moments), moments, done
