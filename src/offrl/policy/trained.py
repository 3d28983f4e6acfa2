"""A trained policy: raw observations in, raw actions out, in one self-contained file."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from offrl.algorithms import algorithm_names, configure, custom
from offrl.algorithms.base import Algorithm, Spec
from offrl.data.dataset import Dataset
from offrl.data.declaring import KINDS, conformed
from offrl.data.familiarity import Familiarity
from offrl.data.hindsight import Hindsight
from offrl.data.holdout import fingerprints
from offrl.data.rewards import RewardScheme, hash_of
from offrl.data.scaling import Scaling
from offrl.data.streams import as_stream
from offrl.envs.task import Layout, Task
from offrl.policy import batches
from offrl.policy.critic import restored_critic
from offrl.policy.episodes import Episode, Episodes, controller_for
from offrl.runs.folder import RunFolder
from offrl.runtime.errors import OffrlError, prefixed
from offrl.runtime.files import require_replaceable
from offrl.runtime.memory import make_room_for_programs
from offrl.runtime.storage import Arrays, named_arrays, read_arrays, restore, write_arrays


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
    to_go_range: tuple[float, float]
    reward_range: tuple[float, float]
    """Of the logged rewards."""
    longest_episode: int
    """That it learned from, offline or online."""
    goal: list[float] | None
    task: Task | None
    data_hash: str | None
    q_units: tuple[float, float] | None = None
    """See `logged_units`."""


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained policy. It takes observations and gives actions in the units of your logs."""

    algorithm: Algorithm
    actor: Any
    scaling: Scaling
    about: Description
    familiarity: Familiarity
    hindsight: Hindsight | None
    seen: np.ndarray
    """The fingerprints of the episodes that it was trained on."""
    critic: Arrays = field(default_factory=dict)
    inherited: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """As `seen`, for the runs that it goes on from."""

    def start(
        self,
        target_return: float | None = None,
        *,
        target: Any = None,
        values: ArrayLike | None = None,
        seed: int | None = None,
        allow_unseen: bool = False,
    ) -> Episode:
        """Begin an episode, by default one like the better ones in the policy's data.

        `target_return` is counted in the reward that the policy was trained on. `target` is an
        example to follow: its observations, or `data.episode(n)` where actions or rewards count
        too. A goal is an example's last observation. `values` of the policy's feature are held in
        turn, with no example. `seed` fixes the actions of a policy that samples them. With
        `allow_unseen`, a label that the logs lack is no error, and makes its step unfamiliar.
        """
        if np.size(np.asarray(target_return)) != 1:
            raise OffrlError("The target return is one number.")
        controller = controller_for(self, target_return, target, values)
        return Episode(Episodes(controller, [seed]), allow_unseen)

    def predict(self, observations: Any) -> Any:
        """The action for each of a batch of observations, for a policy with no memory.

        The batch is an array with a row for each, a list, a dict of arrays or a data frame.
        """
        return batches.predict(self, observations)

    def q_values(self, observations: Any, actions: Any = None) -> np.ndarray:
        """The critics' mean Q for each observation and action, by default the policy's own.

        It is a discounted sum of the rewards that were trained on, in their own units.
        """
        return batches.q_values(self, observations, actions)

    @cached_property
    def restored_critic(self) -> tuple[Any, Any]:
        return restored_critic(self.algorithm, self.critic, self.about.spec)

    def has_seen(self, data: Dataset) -> np.ndarray:
        """Per episode of `data`, whether the policy was trained on it, or on a part of it."""
        seen, known = np.zeros(data.episodes, bool), self.inherited
        if data.content_hash == self.about.data_hash:  # fingerprints of short episodes collide
            seen = ~self.algorithm.held_out_rows(data)[data.last_rows]
        else:
            known = np.append(known, self.seen)
        if known.size:
            seen |= data.per_episode(np.isin(fingerprints(data, self.scaling), known)) > 0
        return seen

    def fitted(self, data: Dataset) -> Dataset:
        """`data` with the policy's categories and limits. It is refused if it has other columns."""
        layout, taken = self.about.layout, data.actions.shape[1:]
        is_sole = layout.discrete and taken == (1,)  # it is yet to be declared discrete
        pairs: dict[str, tuple[Any, Any]] = {
            "observations of shape": (data.observations.shape[1:], layout.observation_shape),
            "actions of shape": (() if is_sole else taken, layout.action_shape),
        }
        for kind in KINDS:
            found, own = (getattr(each.origin, f"{kind}_names") for each in (data, layout))
            if found and own and [*map(str.casefold, found)] != [*map(str.casefold, own)]:
                pairs[f"the {kind} columns"] = found, own
        parts: dict[str, Any] = {
            "observation": [each.origin.observation_keys for each in (data, layout)],
            "action": [[x.path for x in each.schema.action_parts] for each in (data, layout)],
        }
        for kind, both in parts.items():
            if all(both):
                names: Any = tuple([*map("/".join, paths)] for paths in both)
                pairs[f"the {kind} parts, in order,"] = names
        for what, (found, own) in pairs.items():
            if found != own:
                raise OffrlError(
                    f"{data.origin.name} has {what} {found}, but the policy was trained on {own}."
                )
        if layout.origin.declared and not data.origin.declared:
            data = replace(data, origin=replace(data.origin, declared=layout.origin.declared))
        if layout.origin.endless and data.content_hash != self.about.data_hash:
            data = as_stream(data)
        with prefixed(data.origin.name):
            return conformed(data, layout.schema, layout.discrete)

    def holding(self, values: ArrayLike) -> np.ndarray:
        """The feature at each step of an episode that holds each of `values` in turn."""
        feature = getattr(self.algorithm, "feature", None)
        if self.hindsight is None or feature is None:
            raise OffrlError(f"This {self.about.algorithm} policy takes no values; cdt does.")
        return self.hindsight.holding(values, self.about.spec.horizon, str(feature))

    def call(self, method: str, *arguments: Any, xp: Any = np) -> Any:
        """One of the algorithm's acting functions on this policy's actor, compiled for NumPy."""
        if xp is not np:
            return getattr(self.algorithm, method)(self.actor, *arguments)
        return _compiled(self._form, method, self._leaves, *arguments)

    @cached_property
    def _leaves(self) -> list[jax.Array]:
        return jax.tree.leaves(self.actor)  # once, since it takes longer than the network does

    @cached_property
    def _form(self) -> "_Form":
        make_room_for_programs()
        return _form(self.algorithm, jax.tree.structure(self.actor))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the one file that `load_policy` needs."""
        require_replaceable(Path(path), rb"\"algorithm\": ")
        arrays = named_arrays(self.actor, "actor") | self.critic
        arrays |= {"seen": self.seen, "inherited": self.inherited}
        for name in ("scaling", "familiarity", "hindsight"):
            arrays |= named_arrays((part := getattr(self, name)) and asdict(part), name)
        about = replace(self.about, reward=self.about.reward.stored)
        write_arrays(Path(path), arrays, asdict(about))

    def __repr__(self) -> str:
        return f"Policy({self.about.algorithm!r}, trained on {self.about.layout.origin.name!r})"


def load_policy(
    path: str | PathLike[str], functions: Mapping[str, Callable[..., Any]] | None = None
) -> Policy:
    """Open a run folder's policy, or a policy file. Needs neither the data nor an environment.

    No file holds code, so a function of your own is given again in `functions`, under its
    setting's name or as "reward".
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
            familiarity = Familiarity(**fields("familiarity."))
            hindsight = Hindsight(**own) if (own := fields("hindsight.")) else None
        except (ValidationError, TypeError, KeyError) as error:
            raise OffrlError("not a policy file. A run's is policy.safetensors.") from error
        functions = dict(functions or {})
        if about.reward.code and (function := functions.pop("reward", None)):
            if hash_of(function) != about.reward.code:
                raise OffrlError("it was trained with another reward function than this one.")
            about = replace(about, reward=replace(about.reward, function=function))
        for name in functions:
            if not str(about.settings.get(name)).startswith(custom.PREFIX):
                raise OffrlError(f"its {name!r} is not a function of your own.")
        if about.algorithm not in algorithm_names():
            raise OffrlError(
                f"its algorithm, {about.algorithm!r}, is not known here. Install the package that "
                "declares it, or call offrl.register_algorithm before you open the policy."
            )
        algorithm = configure(about.algorithm, "paper", about.settings | functions)
        state = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), about.spec))
        actor = restore(state.actor, arrays, "actor")
        critic = {name: x for name, x in arrays.items() if name.startswith("critic.")}
        kept = familiarity, hindsight, seen, critic, arrays.get("inherited", seen[:0])
        return Policy(algorithm, actor, scaling, about, *kept)


@dataclass(frozen=True, eq=False)
class _Form:
    """One object for all policies that share a program, since hashing settings slows each step."""

    algorithm: Algorithm
    structure: Any


_form = lru_cache(256)(_Form)


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(form: _Form, method: str, leaves: Any, *arguments: Any) -> Any:
    # A GPU's default, TF32, would give other actions than a CPU worker or the ONNX file does.
    with jax.default_matmul_precision("highest"):
        return getattr(form.algorithm, method)(
            jax.tree.unflatten(form.structure, leaves), *arguments
        )
