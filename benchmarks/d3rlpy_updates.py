# /// script
# requires-python = ">=3.11"
# dependencies = ["d3rlpy==2.8.1"]
# ///
"""The d3rlpy side of speed.py, in an environment of its own.

Reads lines of "method seconds" and answers each with "= seconds per update".
"""

import sys
import time

import d3rlpy
import numpy as np
from d3rlpy.models import VectorEncoderFactory

with np.load(sys.argv[1]) as arrays:
    data = d3rlpy.dataset.MDPDataset(**arrays)

two, three = VectorEncoderFactory([256] * 2), VectorEncoderFactory([256] * 3)
CONFIGS = {
    "iql": d3rlpy.algos.IQLConfig(
        batch_size=256,
        actor_encoder_factory=two,
        critic_encoder_factory=two,
        value_encoder_factory=two,
    ),
    "cql": d3rlpy.algos.CQLConfig(
        batch_size=256,
        actor_encoder_factory=three,
        critic_encoder_factory=three,
        n_action_samples=10,
        alpha_learning_rate=0.0,  # no Lagrange step, which would score all actions a second time
    ),
    "dt": d3rlpy.algos.DecisionTransformerConfig(
        batch_size=64,
        context_size=20,
        num_layers=3,
        num_heads=1,
        max_timestep=1000,
        encoder_factory=VectorEncoderFactory([128], exclude_last_activation=True),
    ),
}


def updater(name: str):
    """One update as `fit` makes it, sampling included and logging left out."""
    algorithm = CONFIGS[name].create(device="cpu:0")
    algorithm.create_impl(
        data.dataset_info.observation_signature.shape[0], data.dataset_info.action_size
    )
    if name.startswith("dt"):
        return lambda: algorithm.update(data.sample_trajectory_batch(64, 20))
    return lambda: algorithm.update(data.sample_transition_batch(256))


updaters = {name: updater(name) for name in CONFIGS}
for line in sys.stdin:
    name, seconds = line.split()
    updaters[name]()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < float(seconds):
        updaters[name]()
        count += 1
    print("=", (time.perf_counter() - start) / count, flush=True)
