"""`offrl export`: convert, replay logged episodes through the result, and only then write it."""

import json
import os
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from offrl.data import streams
from offrl.data.dataset import Dataset
from offrl.data.declaring import KINDS
from offrl.data.familiarity import Familiarity
from offrl.data.scaling import Scaling
from offrl.data.schema import Schema
from offrl.policy.controller import Controller
from offrl.policy.episodes import Episodes, controller_for
from offrl.policy.graph import Graph
from offrl.policy.trained import Policy
from offrl.runtime.errors import OffrlError, missing_extra
from offrl.runtime.files import require_replaceable, write_atomically

MODEL_NAME = "offrl_policy"
OPSET = 18
"""One that onnxruntime 1.20 loads, since a controller's runtime is seldom new."""
REPLAYED_EPISODES, MOST_REPLAYED_STEPS = 8, 1000
TOLERANCE = 1e-3
"""Of an action's range. Inputs are rounded to single precision, so it cannot be much tighter."""
MOST_FLIPPED_SHARE = 0.002
"""Of actions that are picked by a score, since two scores may all but tie."""


def export(
    policy: Policy,
    file: str | PathLike[str],
    data: Dataset,
    *,
    target_return: float | None = None,
    values: ArrayLike | None = None,
) -> dict[str, Any]:
    """Write `policy` as an ONNX file, and return what the file says of itself.

    `data` is what it was trained on, and the file is checked on it.
    """
    if not isinstance(policy, Policy) or not isinstance(data, Dataset):
        raise OffrlError("export takes a policy, a file's name and the policy's Dataset.")
    path = Path(file).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise OffrlError(f"{path}: give the name of a file that ends in .onnx.")
    require_replaceable(path, MODEL_NAME.encode())
    data = policy.fitted(data)
    if not _is_own(policy, data):
        name = policy.about.layout.origin.name
        raise OffrlError(
            f"{data.origin.name} is not the data that the policy was trained on, {name}."
        )
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    try:
        import jax2onnx
        import onnx_ir.passes.common
        import onnxruntime
    except ImportError:
        raise missing_extra("Exporting", "onnx") from None

    if policy.about.data_hash is None:  # format 1 kept no clusters
        policy = replace(policy, familiarity=Familiarity.fit(data, policy.scaling))
    graph = Graph(controller := controller_for(policy, target_return, values=values))
    if policy.about.reward.code and controller.needs_rewards:
        raise OffrlError(
            "This policy counts down a reward function of your own, which no ONNX file can hold. "
            "Train it on data.relabel(function), and give the file those rewards."
        )
    shape, kind = policy.about.layout.observation_shape, np.uint8 if data.has_frames else np.float32
    state_size = sum(graph.sizes) * graph.has_state
    shapes = {"applied": (data.actions[0].size,), "reward": (), "state": (state_size,)}
    converted: Any = jax2onnx.to_onnx(
        lambda *given: graph(*given),
        [jax.ShapeDtypeStruct(("batch", *shape), kind)]
        + [jax.ShapeDtypeStruct(("batch", *shapes[x]), np.float32) for x in graph.inputs[1:]],
        model_name=MODEL_NAME,
        opset=OPSET,
        input_names=graph.inputs,
        output_names=["action", "unfamiliarity", "next_state"][: 2 + graph.has_state],
    )
    # The converter leaves unused constants, of which a runtime would warn at every load.
    pruned = onnx_ir.passes.common.RemoveUnusedNodesPass()(onnx_ir.from_proto(converted))
    model = onnx_ir.to_proto(pruned.model)
    about = _description(controller, state_size) | {"inputs": graph.inputs}
    for key, value in about.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    about["largest_difference"] = _replayed(session, controller, data, state_size)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return about


def _is_own(policy: Policy, data: Dataset) -> bool:
    if policy.about.data_hash is not None:
        return policy.about.data_hash == data.content_hash
    # These are all that format 1 kept of the data's values. It knew no categories.
    own, found = policy.scaling, Scaling.fit(replace(data, schema=Schema()))
    is_alike = np.array_equal(own.columns, found.columns) and np.allclose(
        own.std, found.std, atol=0
    )
    return is_alike and np.allclose(own.mean, found.mean, atol=1e-6 * own.std.min(initial=1))


def _description(controller: Controller, state_size: int) -> dict[str, Any]:
    about, scaling = controller.policy.about, controller.policy.scaling
    aims = about.target_return is not None
    return {
        "algorithm": about.algorithm,
        "observation_names": about.layout.origin.observation_names,
        "action_names": about.layout.origin.action_names,
        "action_low": scaling.action_low.tolist(),
        "action_high": scaling.action_high.tolist(),
        **{
            f"{kind}_labels": [
                {"column": n, "labels": [*each.by_code.values()], "codes": [*each.by_code]}
                for n, each in about.layout.schema.categories(kind).items()
            ]
            for kind in KINDS
        },
        "observation_parts": [*map("/".join, about.layout.origin.observation_keys)],
        "action_parts": ["/".join(part.path) for part in about.layout.schema.action_parts],
        "masks": [asdict(mask) for mask in about.layout.schema.masks],
        "limits": [each.text for each in about.layout.origin.declared.limits],
        "max_moves": [{"column": n, "move": x} for n, x in about.layout.origin.declared.max_moves],
        "state_size": state_size,
        "target_return": float(controller.target_return) if aims else None,
        "episode_steps": about.spec.horizon,
    }


def _replayed(session: Any, controller: Controller, data: Dataset, state_size: int) -> float:
    """How far the file's actions are from the policy's at worst, as a share of their range."""
    scaling, count = controller.policy.scaling, REPLAYED_EPISODES
    actors = Episodes(controller, [0] * count)
    actors.generators = []  # the file takes the likeliest action
    chosen = np.argsort(data.lengths)[np.linspace(data.episodes - 1, 0, count).astype(int)]
    span = np.where(
        scaling.action_high > scaling.action_low, scaling.action_high - scaling.action_low, np.inf
    )
    rewards, state, differences = np.zeros(count), np.zeros((count, state_size), np.float32), []
    before = streams.last_actions(data)
    for step in range(min(data.lengths.max(), MOST_REPLAYED_STEPS)):
        rows = np.minimum(data.offsets[chosen] + step, data.last_rows[chosen])
        seen = data.states[rows]
        given = {
            "observation": seen if data.has_frames else seen.astype(np.float32),
            "applied": before[rows].astype(np.float32),
            "reward": rewards.astype(np.float32),
            "state": state,
        }
        action, _, *later = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})
        own = actors.act(seen, rewards, before[rows] if controller.plant else None)
        gaps = np.abs(action - own).reshape(count, -1) / span
        differences += list(gaps.max(axis=1)[step < data.lengths[chosen]])
        rewards, state = data.rewards[rows], later[0] if later else state
    disagreeing = ~np.less_equal(differences, 0 if scaling.discrete else TOLERANCE)
    task = controller.policy.about.task
    is_rounded = bool(scaling.options or (task and task.whole_actions))
    picks = is_rounded or controller.policy.algorithm.picks_among_candidates
    if disagreeing.mean() > picks * MOST_FLIPPED_SHARE:
        raise OffrlError(
            f"The ONNX graph disagrees with the trained policy in {disagreeing.sum():,} of "
            f"{len(differences):,} logged steps, by up to {np.max(differences):.2%} of an action's "
            "range, so no file was written. Its inputs have single precision: if a column varies "
            "little beside its size, subtract a constant from it and train again."
        )
    return float(np.max(differences))
