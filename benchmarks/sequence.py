"""DC's update against DT's at equal sizes, and how long a `fast` policy takes to act.

    uv run python benchmarks/sequence.py

Run it on a quiet machine. DC and DT take turns, and each figure is a median.
"""

import statistics
import time

from speed import ant_sized_arrays, our_side

import offrl

SIZES = {
    "width 128, context 20": ("paper", {"width": 128, "context": 20}),
    "width 256, context 8": ("paper", {"width": 256, "context": 8}),
    "fast": ("fast", {"steps": 1_000_000}),
}
POLICIES = ("dt", "dc", "dc-hybrid", "dt-learned-attention", "ds4", "odt", "odc", "rvs")
ROUNDS = 3


def seconds_per_action(name: str, data: offrl.Dataset) -> float:
    """Through the public interface, from a raw observation to a raw action."""
    episode, times = offrl.train(name, data, steps=1, progress=False).start(), []
    for observation in data.observations[:1000]:
        start = time.perf_counter()
        episode.act(observation, 1.0)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    data = offrl.Dataset.from_arrays(**ant_sized_arrays())
    print("| Sizes | DT ms | DC ms | Speed-up (target 1.3×) |\n|---|---:|---:|---:|")
    for label, (preset, settings) in SIZES.items():
        sides = [our_side(name, data, preset, settings)[0] for name in ("dt", "dc")]
        rounds = [[measure() for measure in sides] for _ in range(ROUNDS)]
        dt, dc = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {label} | {dt * 1e3:.1f} | {dc * 1e3:.1f} | {dt / dc:.2f}× |")
    print("\n| Policy | ms per action (target 0.5) |\n|---|---:|")
    for name in POLICIES:
        print(f"| {name} | {seconds_per_action(name, data) * 1e3:.2f} |")


if __name__ == "__main__":
    main()
