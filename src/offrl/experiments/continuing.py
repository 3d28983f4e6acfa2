"""`offrl train --from`: a finished run as the start of a new one, on the same or newer logs."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from offrl.algorithms.base import Algorithm
from offrl.data.columns import flatten
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling
from offrl.policy.trained import Policy, load_policy
from offrl.runs.code_hash import short_hash
from offrl.runs.folder import RunFolder
from offrl.runs.records import identity
from offrl.runtime.errors import OffrlError
from offrl.runtime.storage import Arrays, checksum, named_arrays, read_arrays
from offrl.training.loop import initial_state

SLACK, MOST_BEYOND = 0.05, 0.01
"""Newer actions may pass the policy's range by this much of it, in all but this share of steps."""


@dataclass(frozen=True, eq=False)
class Start:
    folder: RunFolder
    policy: Policy
    state: Arrays

    @classmethod
    def of(cls, run: str | PathLike[str], functions: Any = None) -> "Start":
        if not isinstance(run, str | PathLike):
            raise OffrlError("Going on needs a run's folder, which train writes if given `out`.")
        folder = RunFolder(Path(run).expanduser())
        policy = load_policy(folder.finished_policy(), functions)
        if not folder.checkpoint_file.exists():
            raise OffrlError(f"{folder.checkpoint_file} is missing. Train the run again.")
        return cls(folder, policy, read_arrays(folder.checkpoint_file)[0])

    @property
    def checksum(self) -> int:
        return checksum(named_arrays(self.policy.actor, "actor"))

    @cached_property
    def base(self) -> str:
        """The same for all seeds of one experiment, so that a report pools only those."""
        record = self.folder.record()
        own = identity(record | {"seed": 0, "continued_from": None, "finetuned_from": None})
        return short_hash((own, record.get("base"), record.get("code")))

    def require_same_networks(self, algorithm: Algorithm) -> None:
        shapes = initial_state.eval_shape(algorithm, self.policy.about.spec, 0)
        own = initial_state.eval_shape(self.policy.algorithm, self.policy.about.spec, 0)
        is_alike = jax.tree.leaves(shapes) == jax.tree.leaves(own)
        if not is_alike or algorithm.lookback != self.policy.algorithm.lookback:
            raise OffrlError(
                f"These settings give other networks than {self.folder.path} has, so they cannot "
                "go on from it."
            )

    def fitted(self, data: Dataset) -> Dataset:
        """`data` as the networks read it. It is refused if they cannot take it all in."""
        data, own = self.policy.fitted(data), self.policy.scaling
        if data.content_hash == self.policy.about.data_hash:
            return data
        declared = self.policy.about.layout.origin.declared
        news = _news(data, own, Scaling.fit(data))
        if data.origin.declared.meaning != declared.meaning:
            news = "other limits or disturbances"
        if news:
            raise OffrlError(
                f"{data.origin.name} has {news}, for which the networks of {self.folder.path} have "
                "no place. Train on it afresh."
            )
        return data

    def inherited(self, algorithm: Algorithm, data: Dataset) -> np.ndarray:
        """The fingerprints of what it has seen, unless the new run sees all of that anyway."""
        policy = self.policy
        is_same = data.content_hash == policy.about.data_hash
        is_covered = is_same and algorithm.held_out == policy.algorithm.held_out
        return policy.inherited if is_covered else np.union1d(policy.inherited, policy.seen)


def _news(data: Dataset, own: Scaling, found: Scaling) -> str | None:
    if (moving := np.setdiff1d(found.columns, own.columns)).size:
        return f"changes in observation {data.columns_text('observation', moving)}, once constant"
    for column in np.unique(found.columns[found.is_label]):
        codes = found.levels[found.columns == column]
        if not own.levels.size or not np.isin(codes, own.levels[own.columns == column]).all():
            return f"a new label in observation {data.columns_text('observation', column)}"
    taken, width = flatten(data.actions), own.action_high - own.action_low
    is_beyond = (taken < own.action_low - SLACK * width) | (taken > own.action_high + SLACK * width)
    is_new = is_beyond.mean(0) > MOST_BEYOND
    for column, codes in own.options.items():
        is_new[column] = not np.isin(taken[:, column], codes).all()
    if is_new.any():
        return f"new values of action {data.columns_text('action', np.flatnonzero(is_new))}"
    return None
