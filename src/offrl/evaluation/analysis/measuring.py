"""Probing a policy that aims for something: its weights, and its play with inputs changed."""

from dataclasses import dataclass, field

import jax
import numpy as np

from offrl.data.buffer import returns_to_go
from offrl.data.dataset import Dataset
from offrl.data.hindsight import sums
from offrl.data.segments import Batch
from offrl.envs.task import Task
from offrl.evaluation.rollout import episode_seeds
from offrl.evaluation.statistics import Estimate, mean_estimate
from offrl.evaluation.tracing import Trace, trace
from offrl.nets.mixers import Attention, Convolution
from offrl.nets.sequence import DECIDING_TOKEN, SequenceModel
from offrl.nets.state_space import StateSpace
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.trained import Policy

TARGETS, EPISODES_PER_TARGET = 8, 4
MOST_WINDOWS = 512
LONGEST_REPLAY = 5000


@dataclass(frozen=True)
class Removal:
    name: str
    values: list[float]
    """Per episode: the score, or the raw return without references."""
    change: Estimate


@dataclass
class Analysis:
    policy: Policy
    task: Task | None
    reads_data: bool
    """Attention and predictions come from logged episodes, not the policy's own."""
    removals: list[Removal] = field(default_factory=list)
    """The intact policy first."""
    steering: np.ndarray | None = None
    """Requested and achieved returns, of shape (2, target, episode)."""
    kinds: tuple[str, ...] = ()
    has_attention: bool = False
    attention: dict[int, np.ndarray] = field(default_factory=dict)
    """By block: mean weights of shape (head, token, token)."""
    windows_seen: int = 0
    filters: dict[int, np.ndarray] = field(default_factory=dict)
    """By block: mean absolute weights of shape (lag, kind); NaN where unused."""
    predictions: np.ndarray | None = None
    """True and predicted returns-to-go, of shape (2, step)."""

    @property
    def unit(self) -> str:
        return "score" if self.task and self.task.reference_returns else "return"

    @property
    def is_relative(self) -> bool:
        """Whether a share of the intact result means anything."""
        return self.unit == "score" and sum(self.removals[0].values) > 0

    @property
    def explained(self) -> float | None:
        if self.predictions is None or np.ptp(self.predictions[0]) == 0:
            return None
        true, predicted = self.predictions
        return float(1 - np.square(true - predicted).mean() / true.var())


def measure(policy: Policy, task: Task | None, data: Dataset | None, episodes: int) -> Analysis:
    analysis, traces = Analysis(policy, task, reads_data=data is not None), []
    if task:
        traces = with_inputs_zeroed(analysis, task, episode_seeds(policy.about.seed, episodes))
        if policy.about.target_return is not None:
            _with_other_targets(analysis, task)
    if data:
        traces = _logged(policy, data, episodes)
    if isinstance(model := policy.actor, SequenceModel):
        _read_mixers(analysis, model, traces)
        if model.return_head and traces:
            analysis.predictions = np.hstack(
                [(sums(each.earned), each.predicted) for each in traces]
            )
    return analysis


def with_inputs_zeroed(analysis: Analysis, task: Task, seeds: list[int]) -> list[Trace]:
    policy = analysis.policy
    inputs = {"goal": "conditions"} if policy.about.goal else {}
    if policy.about.target_return is not None:
        inputs["returns"] = "returns_to_go"
    inputs["states"] = "observations"
    if getattr(policy.actor, "action_embedding", None):
        inputs["actions"] = "actions"
    played = {
        label: trace(Episodes(controller_for(policy), seeds, zeroed=name), task, seeds)
        for label, name in ({"nothing": None} | inputs).items()
    }
    for label, traces in played.items():
        totals = [float(each.rewards.sum()) for each in traces]
        values = [total if (score := task.score(total)) is None else score for total in totals]
        intact = analysis.removals[0].values if analysis.removals else values
        analysis.removals.append(Removal(label, values, mean_estimate(np.subtract(values, intact))))
    return played["nothing"]


def _with_other_targets(analysis: Analysis, task: Task) -> None:
    """Ask for returns from the data's lowest to well above its highest."""
    low, high = analysis.policy.about.return_range
    asked = np.linspace(low, high + 0.4 * ((high - low) or abs(high) or 1), TARGETS)
    asked = np.repeat(asked, EPISODES_PER_TARGET)
    seeds = episode_seeds(analysis.policy.about.seed, EPISODES_PER_TARGET) * TARGETS
    traces = trace(Episodes(controller_for(analysis.policy, asked), seeds), task, seeds)
    achieved = [each.earned.sum() for each in traces]
    analysis.steering = np.reshape([asked, achieved], (2, TARGETS, EPISODES_PER_TARGET))


def _logged(policy: Policy, data: Dataset, episodes: int) -> list[Trace]:
    """Some of the data's episodes, replayed through the policy with their logged actions."""
    about = policy.about
    data = policy.fitted(data)
    earned, traces = about.reward.relabel(data), []
    remaining, whole = returns_to_go(data, earned), np.flatnonzero(data.whole)
    for number in np.random.default_rng(0).permutation(whole)[:episodes]:
        rows = np.arange(data.offsets[number], data.offsets[number + 1])[:LONGEST_REPLAY]
        actions = policy.scaling.encode_actions(data.actions[rows])
        actors, predicted = Episodes(controller_for(policy), [0]), np.zeros(len(rows))
        for step, row in enumerate(rows):
            actors.act(data.observations[row][None], np.zeros(1))
            actors.take(actions[step][None])
            predicted[step] = actors.predicted_returns[0]
        observations = policy.scaling.encode_observations(data.observations[rows])
        # What lies beyond the replayed part is folded into its last step.
        paid = np.append(earned[rows[:-1]], remaining[rows[-1]])
        asked = remaining[rows] / about.reward_unit
        traces.append(Trace(observations, actions, asked, predicted, data.rewards[rows], paid))
    return traces


def _read_mixers(analysis: Analysis, model: SequenceModel, traces: list[Trace]) -> None:
    analysis.kinds = model.kinds
    if model.state_first:  # it is told its own predictions
        unit = analysis.policy.about.reward_unit
        traces = [each._replace(asked=each.predicted / unit) for each in traces]
    for position, block in enumerate(model.blocks):
        if isinstance(block.mixer, Convolution):
            weights = np.abs(block.mixer.filters).mean(-1)
            # Weights that reach past the window, or feed no action, keep their initial values.
            lags, kinds = np.indices(weights.shape)
            reaches = lags <= (analysis.policy.algorithm.history - 1) * len(analysis.kinds) + kinds
            is_read = (position < len(model.blocks) - 1) | (kinds == DECIDING_TOKEN)
            analysis.filters[position] = np.where(reaches & is_read, weights, np.nan)
        elif isinstance(block.mixer, StateSpace):
            kernel = block.mixer.kernel(min(analysis.policy.about.spec.horizon, 200))
            analysis.filters[position] = np.abs(kernel).mean(0)[:, None]
        analysis.has_attention |= isinstance(block.mixer, Attention)
    if analysis.has_attention and (
        windows := _full_windows(traces, analysis.policy.algorithm.history)
    ):
        weights = jax.jit(SequenceModel.attention_weights)(model, windows)
        analysis.attention = {block: np.asarray(each.mean(0)) for block, each in weights.items()}
        analysis.windows_seen = len(windows.mask)


def _full_windows(traces: list[Trace], context: int) -> Batch | None:
    starts = [(each, t) for each in traces for t in range(len(each.rewards) - context + 1)]
    rows = []
    for index in np.random.default_rng(0).permutation(len(starts))[:MOST_WINDOWS]:
        each, start = starts[index]
        steps = np.arange(start, start + context)
        rows.append(
            (each.observations[steps], each.actions[steps], each.asked[steps], steps, steps >= 0)
        )
    return Batch(*map(jax.numpy.asarray, map(np.array, zip(*rows, strict=True)))) if rows else None
