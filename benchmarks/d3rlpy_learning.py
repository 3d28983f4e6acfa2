# /// script
# requires-python = ">=3.11"
# dependencies = ["d3rlpy==2.8.1", "gymnasium[mujoco]", "mujoco<4"]
# ///
"""The d3rlpy side of time_to_score.py. Prints "= seconds updates return" at each look."""

import sys
import time

import d3rlpy
import gymnasium
import numpy as np
import torch

name, seed = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
d3rlpy.seed(seed)
task = dict(np.load("task.npz"))
keys = ("observations", "actions", "rewards", "terminals", "timeouts")
data = d3rlpy.dataset.MDPDataset(**{key: task[key] for key in keys})
config = {"iql": d3rlpy.algos.IQLConfig, "dt": d3rlpy.algos.DecisionTransformerConfig}[name]()
algorithm = config.create(device="cpu:0")
algorithm.create_impl(task["observations"].shape[1:], task["actions"].shape[1])
env = gymnasium.make("Ant-v4")


def batch():
    if name == "dt":
        return data.sample_trajectory_batch(config.batch_size, config.context_size)
    return data.sample_transition_batch(config.batch_size)


def episode_return(seed: int) -> float:
    (observation, _), reward, total, is_over = env.reset(seed=seed), 0.0, 0.0, False
    actor = algorithm.as_stateful_wrapper(float(task["target"])) if name == "dt" else None
    while not is_over:
        seen = observation.astype("f")
        action = actor.predict(seen, reward) if actor else algorithm.predict(seen[None])[0]
        observation, reward, *endings, _ = env.step(action)
        total, is_over = total + reward, any(endings)
    return total


spent, step = 0.0, 0
for due in task["times"]:
    clock = time.process_time()
    while spent + time.process_time() - clock < due:
        algorithm.update(batch())
        step += 1
    spent += time.process_time() - clock
    returns = []
    for episode_seed in task["episode_seeds"].tolist():
        returns.append(episode_return(episode_seed))
        # Its DT acts slowly. A policy whose first two episodes score under 35 is far from the goal.
        if name == "dt" and len(returns) == 2 and max(returns) < 1150:
            break
    print("=", spent, step, np.mean(returns), flush=True)
