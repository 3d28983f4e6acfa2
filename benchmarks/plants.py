"""From a plant's CSV to an ONNX file by `import`, `improve` and `export`, and then the truth.

uv run python benchmarks/plants.py OUT [PLANT ...] [--seeds 3 4] [--steps 50000] [--drift]

The settings were tuned on seeds from 100 on. The same command resumes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

from offrl.data.plant import Declarations
from offrl.envs.plants import PLANTS

COPIES, TAKEOVER, STRETCHES, COPIES_FOR_DRIFT = 200, 100, 10, 4


def offrl(*words):
    command = [sys.executable, "-m", "offrl", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def exported(kind, folder, steps, seed):
    """The ONNX file, what `improve` said, and how long it took."""
    if not (folder / "said.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        kind.log(steps, seed).write_csv(folder / "log.csv")
        options = {
            "observations": kind.sensors,
            "actions": kind.actuators,
            "disturbances": kind.declared["disturbances"],
            "max-move": [f"{name}={size}" for name, size in kind.declared["max_move"].items()],
        }
        words = [f"--{name}={','.join(values)}" for name, values in options.items()]
        words += [f"--limit={text}" for text in kind.declared["limit"]]
        if not (folder / "data").exists():
            rest = "--reward=profit", "--time=time", "--no-hidden-causes"
            offrl("import", folder / "log.csv", *words, *rest, "--out", folder / "data")
        began = time.monotonic()
        said = offrl("improve", folder / "data", "--seed", seed, "--out", folder / "run", "--json")
        said = json.loads(said) | {"seconds": time.monotonic() - began}
        offrl("export", folder / "run", folder / "policy.onnx")
        (folder / "said.json").write_text(json.dumps(said))
    return folder / "policy.onnx", json.loads((folder / "said.json").read_text())


class Deployed:
    def __init__(self, file):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
        self.session, self.state, self.largest = (
            onnxruntime.InferenceSession(file, options),
            None,
            0,
        )

    def __call__(self, readings, last):
        if self.state is None:
            self.state = np.zeros((last.shape[1], self.session.get_inputs()[-1].shape[1]), "f")
        self.given = {"observation": readings.T.astype("f"), "applied": last.T.astype("f")}
        action, _, self.state = self.session.run(None, self.given | {"state": self.state})
        self.largest = np.maximum(self.largest, abs(action.T - last).max(1))
        return action.T.astype(float)

    def milliseconds(self):
        one = {name: x[:1] for name, x in (self.given | {"state": self.state}).items()}
        return (
            np.median(timeit.repeat(lambda: self.session.run(None, one), number=1, repeat=2000))
            * 1e3
        )


def played(kind, make_control, copies, steps):
    """Per step, the mean reward and the share of copies beyond a limit, after the takeover."""
    (plant := kind(copies)).reset(seed=7)
    declared = Declarations.parsed(kind.sensors, kind.actuators, **kind.declared)
    list(plant.run(plant.conventional(), 3 * TAKEOVER))
    run = plant.run(make_control(plant), TAKEOVER + steps)
    return np.array([(x.reward.mean(), declared.broken(x.readings.T).any(1).mean()) for x in run])[
        TAKEOVER:
    ]


def report(name, kind, options, seed):
    file, said = exported(kind, options.out / f"{name}-{options.steps}-{seed}", options.steps, seed)
    policy, tuned = Deployed(file), np.outer(kind.tuned, np.ones(COPIES))
    controls = lambda _: policy, kind.conventional, lambda plant: plant.reference(tuned)
    own, logged, best = (played(kind, each, COPIES, 5000).mean(0) for each in controls)
    gain, moves = own[0] - logged[0], policy.largest / [*kind.declared["max_move"].values()]
    print(
        f"{name} {seed}: {said['chosen']} in {said['seconds']:.0f} s, {said['verdict']}; "
        f"gain {gain:.3f}, which is {gain / (best[0] - logged[0]):.0%} of the reference's; "
        f"estimated {said['gain']:.3f} ({said['gain_low']:.3f} to {said['gain_high']:.3f}); "
        f"limits broken {own[1]:.4%}, estimated {sum(said['violations'].values()):.4%}, "
        f"logs {logged[1]:.3%}, reference {best[1]:.3%}; largest move {moves.max():.6f} of its "
        f"limit; a step {policy.milliseconds():.3f} ms",
        *said["reasons"],
        flush=True,
    )
    if options.drift:
        own, logged = (
            played(kind, each, COPIES_FOR_DRIFT, STRETCHES * options.steps)
            .reshape(STRETCHES, -1, 2)
            .mean(1)
            for each in (lambda _: Deployed(file), kind.conventional)
        )
        print(
            "  gain in each stretch",
            (own - logged)[:, 0].round(3),
            f"broken {own[:, 1].mean():.4%}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("plants", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4])
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--drift", action="store_true", help="also run for ten times the log")
    options = parser.parse_args()
    for name in options.plants or PLANTS:
        for seed in options.seeds:
            report(name, PLANTS[name], options, seed)
