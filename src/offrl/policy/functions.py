"""A controller that the user wrote as a function, and the text that names one."""

import operator
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.dataset import Dataset
from offrl.envs.task import import_typed_module
from offrl.policy.inputs import coded_action
from offrl.policy.trained import Policy, load_policy
from offrl.runtime.errors import OffrlError

Function = Callable[..., Any]
"""From an observation to an action, or a class whose instances are that for one episode each."""


def named_policy(name: str | PathLike[str]) -> Policy | Function:
    """A run, a policy file, or `module:function`."""
    module, _, function = str(name).rpartition(":")
    if Path(name).expanduser().exists() or not (
        module and function.replace(".", "").isidentifier()
    ):
        return load_policy(name)
    try:
        found = operator.attrgetter(function)(import_typed_module(module))
    except AttributeError as error:
        raise OffrlError(f"Cannot find the policy {name!r}: {error}.") from error
    if not callable(found):
        raise OffrlError(f"{name} is not a function from an observation to an action.")
    return found


def for_one_episode(function: Function) -> Function:
    return function() if isinstance(function, type) else function


class Row(np.ndarray):
    """An observation, which also gives its columns by name if they have any."""

    places: Mapping[str, int] = {}

    def __array_wrap__(self, result: Any, context: Any = None, is_scalar: bool = False) -> Any:
        """What is computed from it is a plain array or number."""
        return result[()] if is_scalar else np.asarray(result)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.places:
            names = f" Its names are {', '.join(self.places)}." if self.places else ""
            raise OffrlError(
                f"The controller asked for {key!r}, but an observation is one array of "
                f"{self.size} values, in the order of the logs.{names}"
            )
        return self.view(np.ndarray)[self.places[key] if isinstance(key, str) else key]


class FunctionEpisodes:
    """As `Episodes`, for a function. It sees labels and gives them, as the logs had them."""

    def __init__(self, function: Function, data: Dataset, count: int) -> None:
        self.controls, self.data = [for_one_episode(function) for _ in range(count)], data
        self.places = {name: n for n, name in enumerate(data.observation_names)}
        self.choices = data.schema.categories("action")

    def act(self, observations: np.ndarray, rewards: np.ndarray, applied: np.ndarray) -> np.ndarray:
        data, words = self.data, [x for x in self.data.schema.observations if x.has_words]
        rows = observations.reshape(len(observations), -1).astype(object if words else float)
        for category in words:
            rows[:, category.column] = [category.by_code[int(x)] for x in rows[:, category.column]]
        pairs = zip(self.controls, rows.reshape(-1, *data.states.shape[1:]), strict=True)
        actions = np.array([self._coded(control(self._shown(row))) for control, row in pairs])
        if data.discrete:
            return actions[:, 0].astype(np.int64)
        actions = actions.clip(*data.origin.action_limits or (-np.inf, np.inf))
        return actions.reshape(-1, *data.actions.shape[1:])

    def _shown(self, row: np.ndarray) -> np.ndarray:
        (shown := row.view(Row)).places = self.places
        return shown

    def _coded(self, given: Any) -> np.ndarray:
        data, size = self.data, self.data.actions[0].size
        codes = coded_action(given, data.origin.action_names, data.schema)
        whole = [0] if data.discrete else list(self.choices)
        if codes.size != size or not np.isfinite(codes).all() or (codes[whole] % 1 != 0).any():
            labels = "".join(f" The logs have {x.listed()}." for x in self.choices.values())
            names = f" ({', '.join(data.origin.action_names)})" if data.origin.action_names else ""
            kind = "discrete" if data.discrete else "finite"
            raise OffrlError(
                f"The controller answered {given!r}, but an action is {size} {kind} "
                f"value{'s' * (size > 1)}{names}.{labels}"
            )
        return codes
