"""What value learners' critics expected, beside what really happened."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import scipy

from offrl.study.results import Comparison

KEYS = ("td_error", "held_out_q", "held_out_return", "rollout_q", "rollout_return")
FEWEST_RANKED = 4


@dataclass(frozen=True)
class ValueTable:
    dataset: str
    reward: str
    means: dict[str, dict[str, float]]
    """By method, each figure that it has, averaged over seeds. Its result is `value`."""

    @property
    def agreement(self) -> float | None:
        """Spearman's correlation over methods between a low TD error and a high result."""
        pairs = [
            (-own["td_error"], own["value"])
            for own in self.means.values()
            if {"rollout_q", "value"} <= own.keys()
        ]
        if len(pairs) < FEWEST_RANKED or not np.ptp(pairs, axis=0).all():
            return None
        return float(scipy.stats.spearmanr(pairs).statistic)


def value_tables(comparison: Comparison) -> list[ValueTable]:
    tables = []
    for dataset, reward in comparison.rows:
        means = {}
        for method in comparison.methods:
            cell = comparison.cell(dataset, reward, method)
            figures = {key: cell.field(key) for key in KEYS} | {"value": cell.values}
            if figures["td_error"]:
                means[method] = {key: fmean(seeds) for key, seeds in figures.items() if seeds}
        if means:
            tables.append(ValueTable(dataset, reward, means))
    return tables
