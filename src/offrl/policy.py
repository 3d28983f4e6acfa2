"""A trained policy: raw observations in, raw actions out, in one self-contained file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from offrl.algorithms import algorithm_names, configure, custom
from offrl.algorithms.base import Algorithm, Spec
from offrl.algorithms.following import Follower
from offrl.data.buffer import Windows
from offrl.data.dataset import Dataset
from offrl.data.hindsight import Hindsight, sums
from offrl.data.holdout import fingerprints
from offrl.data.rewards import RewardScheme
from offrl.data.scaling import Scaling
from offrl.envs.task import Layout, Task
from offrl.errors import OffrlError, prefixed
from offrl.files import require_replaceable
from offrl.nets.frames import Frames
from offrl.runs import RunFolder
from offrl.storage import named_arrays, read_arrays, restore, write_arrays
from offrl.targets import as_example, checked_observation


@dataclass(frozen=True)
class Description:
    """All that a policy needs beside its arrays."""

    algorithm: str
    settings: dict[str, Any]
    seed: int
    spec: Spec
    layout: Layout
    reward: RewardScheme
    reward_unit: float
    target_return: float | None
    return_range: tuple[float, float]
    """The data's lowest and highest return, under the reward scheme."""
    goal: list[float] | None
    task: Task | None


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    algorithm: Algorithm
    actor: Any
    scaling: Scaling
    about: Description
    hindsight: Hindsight | None
    seen: np.ndarray
    """The fingerprints of the episodes that it was trained on."""

    def start(
        self,
        target_return: float | None = None,
        *,
        target: Any = None,
        values: ArrayLike | None = None,
        seed: int | None = None,
    ) -> "Episode":
        """Begin an episode, by default one like the best in the policy's data.

        `target_return` is counted in the reward that the policy was trained on. `target` is an
        example to follow: its observations, or `data.episode(n)` where actions or rewards count
        too. A goal is an example's last observation. `values` of the policy's feature are held in
        turn, with no example. `seed` fixes the actions of a policy that samples them.
        """
        return Episode(Episodes(self, [seed], target_return, target=target, values=values))

    def has_seen(self, data: Dataset) -> np.ndarray:
        """Per episode of `data`, whether the policy was trained on it, or on a part of it."""
        return data.per_episode(np.isin(fingerprints(data, self.scaling), self.seen)) > 0

    def require_fitting(self, data: Dataset) -> None:
        """Refuse data whose columns are not those that the policy was trained on."""
        layout = self.about.layout
        pairs: dict[str, tuple[Any, Any]] = {
            "observations of shape": (data.observations.shape[1:], layout.observation_shape),
            "actions of shape": (data.actions.shape[1:], layout.action_shape),
            "discrete =": (data.discrete, layout.discrete),
        }
        for kind in ("observation", "action"):
            found, own = (getattr(each.origin, f"{kind}_names") for each in (data, layout))
            if found and own and [*map(str.casefold, found)] != [*map(str.casefold, own)]:
                pairs[f"the {kind} columns"] = found, own
        for what, (found, own) in pairs.items():
            if found != own:
                raise OffrlError(
                    f"{data.origin.name} has {what} {found}, but the policy was trained on {own}."
                )

    def holding(self, values: ArrayLike) -> np.ndarray:
        """The feature at each step of an episode that holds each of `values` in turn."""
        feature = getattr(self.algorithm, "feature", None)
        if self.hindsight is None or feature is None:
            raise OffrlError(f"This {self.about.algorithm} policy takes no values; cdt does.")
        return self.hindsight.holding(values, self.about.spec.horizon, str(feature))

    def call(self, method: str, *arguments: Any) -> Any:
        """One of the algorithm's acting functions, compiled, on this policy's actor."""
        return _compiled(self.algorithm, method, *self._flat_actor, *arguments)

    @cached_property
    def _flat_actor(self) -> tuple[list[jax.Array], Any]:
        return jax.tree.flatten(self.actor)  # once, since it takes longer than the network does

    def save(self, path: str | PathLike[str]) -> None:
        require_replaceable(Path(path), rb"\"algorithm\": ")
        arrays = named_arrays(self.actor, "actor") | named_arrays(asdict(self.scaling), "scaling")
        arrays |= named_arrays(self.hindsight and asdict(self.hindsight), "hindsight")
        write_arrays(Path(path), arrays | {"seen": self.seen}, asdict(self.about))

    def __repr__(self) -> str:
        return f"Policy({self.about.algorithm!r}, trained on {self.about.layout.origin.name!r})"


def load_policy(
    path: str | PathLike[str], functions: Mapping[str, Callable[..., Any]] | None = None
) -> Policy:
    """Open a run folder's policy, or a policy file. Needs neither the data nor an environment.

    No file holds code, so a feature or aggregator of your own is given again in `functions`, under
    its setting's name.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        file = RunFolder(file).finished_policy()
    arrays, stored = read_arrays(file)

    def fields(prefix: str) -> Any:
        names = (name for name in arrays if name.startswith(prefix))
        return {name.removeprefix(prefix): arrays[name] for name in names}

    with prefixed(str(file)):
        try:
            about = TypeAdapter(Description).validate_python(stored)
            scaling, seen = Scaling(**fields("scaling.")), arrays["seen"]
            hindsight = Hindsight(**kept) if (kept := fields("hindsight.")) else None
        except (ValidationError, TypeError, KeyError) as error:
            raise OffrlError("not a policy file. A run's is policy.safetensors.") from error
        for name in functions or ():
            if not str(about.settings.get(name)).startswith(custom.PREFIX):
                raise OffrlError(f"its {name!r} is not a function of your own.")
        if about.algorithm not in algorithm_names():
            raise OffrlError(
                f"its algorithm, {about.algorithm!r}, is not known here. Install the package that "
                "declares it, or call offrl.register_algorithm before you open the policy."
            )
        algorithm = configure(about.algorithm, "paper", about.settings | dict(functions or {}))
        state = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), about.spec))
        actor = restore(state.actor, arrays, "actor")
        return Policy(algorithm, actor, scaling, about, hindsight, seen)


@partial(jax.jit, static_argnums=(0, 1, 3))
def _compiled(
    algorithm: Algorithm, method: str, leaves: Any, structure: Any, *arguments: Any
) -> Any:
    # A GPU's default, TF32, would give other actions than a CPU worker or the ONNX file does.
    with jax.default_matmul_precision("highest"):
        return getattr(algorithm, method)(jax.tree.unflatten(structure, leaves), *arguments)


class Episodes:
    """Several episodes in step with each other, so that one network call serves them all."""

    def __init__(
        self,
        policy: Policy,
        seeds: Sequence[int | None],
        target_return: float | np.ndarray | None = None,
        *,
        target: Any = None,
        values: ArrayLike | None = None,
    ) -> None:
        about, count = policy.about, len(seeds)
        shape, seen = (count, policy.algorithm.history), policy.algorithm.inputs(about.spec)
        seen_shape = (seen.stack, *seen.shape) if isinstance(seen, Frames) else (seen,)
        if sum(each is not None for each in (target_return, target, values)) > 1:
            raise OffrlError("Give only one of a target return, a target and values.")
        self.guide = _guide(policy, target, values)
        """What each step is told, where that does not depend on how the episode goes."""
        if target_return is None:
            target_return = about.target_return
        elif about.target_return is None:
            raise OffrlError(f"This {about.algorithm} policy takes no target return.")
        elif not np.isfinite(target_return).all():
            raise OffrlError(f"The target return must be finite, not {target_return}.")
        self.policy, self.step = policy, 0
        self.target_return = 0.0 if target_return is None else target_return
        self.return_to_go = np.zeros(count) + self.target_return
        self.earned = np.zeros(count)
        is_random = about.spec.discrete and policy.algorithm.acts_by_chance
        self.dice = [np.random.default_rng(seed) for seed in seeds if is_random]
        self.first_memory = policy.algorithm.fresh_memory(policy.actor, count)
        self.memory = self.critic_memory = self.first_memory
        self.predicted_returns: np.ndarray | None = None
        history: list[Any] = [  # on the host, where it can be shifted in place
            np.zeros((*shape, *seen_shape), np.float32),
            np.zeros((*shape, about.spec.action_size), np.float32),
            np.zeros(shape, np.float32),
            np.zeros(shape, np.int32),
            np.zeros(shape, bool),
        ]
        self.windows: Any = Windows(*history)
        self.decide: Callable[[Windows], jax.Array] = self._policys_own
        """Gives what `Algorithm.act` does. Exploring and analysing put their own function here."""

    def act(self, observations: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """One action per episode. `rewards` are the environment's, for the previous actions."""
        policy, about = self.policy, self.policy.about
        clock = self.step % about.spec.horizon if about.layout.origin.endless else self.step
        if clock == 0:  # a policy for an endless process begins a new piece, as its logs did
            self.earned[:], self.return_to_go[:] = 0, self.target_return
            self.memory = self.critic_memory = self.first_memory
            for column in self.windows[:5]:
                column[:] = 0
        else:
            rewards = about.reward.as_logged(rewards)
            self.earned += rewards
            self.return_to_go -= about.reward.pay(rewards, self.earned, last=False)
        if self.guide is not None:
            self._follow(self.guide, clock)
        seen = policy.scaling.encode_observations(observations)
        if about.spec.frame_shape:
            seen = np.concatenate([self.windows.observations[:, -1, 1:], seen[:, None]], axis=1)
        newest = (
            seen,
            0,
            self.return_to_go / about.reward_unit,
            clock,
            True,
        )
        for column, value in zip(self.windows, newest, strict=False):  # conditions are set
            column[:, :-1] = column[:, 1:]
            column[:, -1] = value
        if getattr(policy.algorithm, "return_head", False):
            predicted, self.critic_memory = policy.call(
                "predict_return", self.windows, self.critic_memory
            )
            self.predicted_returns = np.asarray(predicted, np.float64) * about.reward_unit
        actions = np.asarray(self.decide(self.windows))
        if about.spec.discrete:
            actions = np.eye(actions.shape[1], dtype=np.float32)[actions.argmax(1)]
        self.windows.actions[:, -1] = actions
        self.step += 1
        return policy.scaling.decode_actions(actions).reshape(-1, *about.layout.action_shape)

    def _follow(self, guide: np.ndarray, clock: int) -> None:
        if self.policy.algorithm.aim == "return":
            self.return_to_go[:] = guide[min(clock, len(guide) - 1)]
        else:
            clocks = np.full(len(self.earned), clock)
            self.windows = self.windows._replace(conditions=self.told(guide, clocks))

    def told(self, guide: Any, clocks: Any, arrays: Any = np) -> Any:
        """The rows of `guide` that episodes are shown at `clocks`. `arrays` is NumPy or JAX's."""
        algorithm, now = self.policy.algorithm, clocks.astype(np.int32)[:, None]
        steps = now + np.arange(1 - algorithm.history, algorithm.steps_ahead + 1, dtype="i")[None]
        # After the example's end, its last step stands for each of the policy's own.
        is_known = (steps >= 0) & ((steps < len(guide)) | (steps <= now))
        rows = arrays.asarray(guide)[steps.clip(0, len(guide) - 1)]
        return arrays.where(is_known[..., None], rows, 0)

    def _policys_own(self, windows: Windows) -> jax.Array:
        actions, self.memory = self.policy.call("act", windows, self.memory)
        if self.dice:  # the highest of scores plus Gumbel noise is a sample
            return actions + np.array([each.gumbel(size=actions.shape[1]) for each in self.dice])
        return actions


def _guide(policy: Policy, target: Any, values: ArrayLike | None) -> np.ndarray | None:
    about, algorithm, hindsight = policy.about, policy.algorithm, policy.hindsight
    features = None if values is None else policy.holding(values)
    if target is not None and algorithm.aim is None:
        raise OffrlError(f"This {about.algorithm} policy takes no target; cdt and bdt do.")
    example = None if target is None else as_example(target, about.layout)
    if example and example.rewards is not None:
        example = example._replace(rewards=about.reward.over_episode(example.rewards))
    if about.goal is not None:
        goal = example.observations[-1] if example else np.array(about.goal)
        return policy.scaling.encode_observations(goal[None])
    if hindsight is None:
        return sums(example.part("rewards")) if example else None
    assert isinstance(algorithm, Follower)
    if example:
        features = algorithm.features(example)
        if features.shape[1] != len(hindsight.low):
            raise OffrlError("The feature has other columns than the policy was trained on.")
        hindsight.require_within(features, str(getattr(algorithm, "feature", "its steps")))
    followed = hindsight.best if features is None else features
    statistic = algorithm.statistic(followed, hindsight, policy.scaling) / hindsight.unit
    return np.asarray(policy.call("conditions", statistic.astype(np.float32)))


class Episode:
    """One episode of a policy. It keeps whatever history the method needs."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    @property
    def return_to_go(self) -> float | None:
        """What a policy that aims for a return still lacked at its last action."""
        aims = self._episodes.policy.about.target_return is not None
        return float(self._episodes.return_to_go[0]) if aims else None

    @property
    def predicted_return(self) -> float | None:
        """With a return head: the return-to-go that it expects from the last observation."""
        predicted = self._episodes.predicted_returns
        return None if predicted is None else float(predicted[0])

    def act(
        self, observation: ArrayLike | dict[str, Any], reward: float | None = None
    ) -> np.ndarray:
        """The action for `observation`.

        `reward` is the environment's own for the previous action, whatever scheme the policy
        was trained on. Left out, it counts as 0.
        """
        values = checked_observation(observation, self._episodes.policy.about.layout)
        rewards = np.array(0.0 if reward is None else reward, np.float64).reshape(1)
        if not np.isfinite(rewards[0]):
            raise OffrlError(f"The reward must be finite, not {reward}.")
        return self._episodes.act(values[None], rewards)[0]
