"""How far an observation is from the logged ones, small enough to ship with a policy."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from offrl.data.columns import flatten, thinned
from offrl.data.dataset import Dataset
from offrl.data.scaling import Scaling, without_glitches

MOST_CENTRES, ROWS_PER_CENTRE = 512, 20
FAMILIAR_SHARE = 0.995
PROCESS_RADII = 3.0
BROKEN = 1e9
"""The unfamiliarity of an input that is not finite, or absurd."""


@dataclass(frozen=True, eq=False)
class Familiarity:
    """Clusters of the logged observations. It takes NumPy's or JAX's arrays."""

    centres: np.ndarray
    radius: Any
    usual: np.ndarray
    """The mean observation, in the user's units."""
    sensitivity: np.ndarray
    """Per column: 0 if it varied, and else such that a move of about 1% is unfamiliar."""

    @classmethod
    def fit(cls, data: Dataset, scaling: Scaling) -> "Familiarity":
        logged = thinned(data.observations, 4000 if data.has_frames else 30_000)
        rows = np.random.default_rng(0).permutation(_as_rows(scaling.encode_observations(logged)))
        usual = np.zeros(0) if data.has_frames else logged[0].ravel().astype(float)
        sensitivity = 100 / (np.abs(usual) + 0.1)
        if not data.has_frames:
            usual[scaling.columns], sensitivity[scaling.columns] = scaling.mean, 0
        if rows.shape[1] == 0:
            return cls(rows[:1], 1.0, usual, sensitivity)
        fitted, spare = np.array_split(rows, 2) if len(rows) > 1 else (rows, rows)
        first = fitted[: np.clip(len(fitted) // ROWS_PER_CENTRE, 1, MOST_CENTRES)]
        with warnings.catch_warnings(action="ignore"):  # an empty cluster keeps its centre
            centres, _ = scipy.cluster.vq.kmeans2(fitted, first, iter=5, minit="matrix")
        radius = np.quantile(scipy.cluster.vq.vq(spare, centres)[1], FAMILIAR_SHARE)
        return cls(centres, max(float(radius), 0.01), usual, sensitivity)

    def of_process(self, data: Dataset, scaling: Scaling) -> "Familiarity":
        """Stricter on each column's range, and laxer on new combinations of logged values.

        A plant runs best near a limit, where its logs seldom are, and regressions carry over there.
        """
        columns, usual, sensitivity = (
            scaling.columns[~scaling.is_label],
            self.usual.copy(),
            self.sensitivity.copy(),
        )
        low, high = (x[columns].astype(float) for x in without_glitches(flatten(data.observations)))
        usual[columns], sensitivity[columns] = (
            (low + high) / 2,
            1 / np.where(high > low, 0.51 * (high - low), np.inf),
        )
        return Familiarity(self.centres, PROCESS_RADII * self.radius, usual, sensitivity)

    def distance(self, standard_observations: Any) -> Any:
        """To the nearest cluster, scaled so that 99.5% of the logged ones are within 1."""
        x, lengths = _as_rows(standard_observations), np.square(self.centres).sum(1)[None]
        squared = (lengths - 2 * x @ self.centres.T).min(1) + (x * x).sum(1)
        return abs(squared) ** 0.5 / float(self.radius)

    def moved(self, raw_rows: Any) -> Any:
        """Per column that never changed, how far it has. NaN for any value that is not finite."""
        return abs(raw_rows - self.usual[None]) * self.sensitivity[None]


def _as_rows(observations: Any) -> Any:
    """Of frames, every so many pixels."""
    if observations.ndim == 2:
        return observations
    size = math.prod(observations.shape[1:])
    return observations.reshape(observations.shape[0], size)[:, :: size // 1000 * 2 + 1]
