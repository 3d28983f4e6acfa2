"""What is known of the families of environments: their packages, limits and reference returns."""

import contextlib
import importlib
import io
import re

from gymnasium.envs.registration import EnvSpec

from offrl.runtime.errors import missing_extra

# The returns of a random and an expert policy, from D4RL's infos.py.
D4RL_REFERENCES = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}
# Of random play and a professional, rounded as the Decision Transformer papers round them.
ATARI_REFERENCES = {
    "assault": (222.0, 742.0),
    "asterix": (210.0, 8503.0),
    "breakout": (2.0, 30.0),
    "frostbite": (65.0, 4335.0),
    "gopher": (258.0, 2412.0),
    "pong": (-21.0, 15.0),
    "qbert": (164.0, 13455.0),
    "seaquest": (68.0, 42055.0),
}
ATARI_TIME_LIMIT = 27_000
"""Half an hour of play."""
_MAZE = re.compile(r"(Ant|Point)Maze_(?!.*Dense)")
# The ids that each optional package registers, and the extra that installs it.
_PROVIDERS = {
    "ale_py": (re.compile(r"ALE/|\w+NoFrameskip-"), "atari"),
    "gymnasium_robotics": (
        re.compile(r"(Ant|Point)Maze_|AdroitHand|FrankaKitchen|Fetch[A-Z]|Hand(Reach|Manipulate)"),
        "robotics",
    ),
}
# Words in an entry point, and the packages beside Gymnasium that then decide what happens.
_SIMULATORS = {
    "gymnasium_robotics": ("gymnasium-robotics", "mujoco"),
    "mujoco": ("mujoco",),
    "offrl.envs.cheetahs": ("mujoco",),
    "ale_py": ("ale-py",),
}


def import_provider(env: str) -> None:
    """Import the package that registers `env`, if it is one of our own extras."""
    for package, (pattern, extra) in _PROVIDERS.items():
        if pattern.match(env):
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # notices about other environments
                    importlib.import_module(package)
            except ImportError:
                raise missing_extra(env, extra) from None


def simulator_packages(spec: EnvSpec) -> tuple[str, ...]:
    return next((names for word, names in _SIMULATORS.items() if word in str(spec.entry_point)), ())


def is_atari(spec: EnvSpec) -> bool:
    return "ale-py" in simulator_packages(spec)


def is_ant(spec: EnvSpec) -> bool:
    """Whether it is Gymnasium's own."""
    return spec.name == "Ant" and not spec.namespace


def is_maze(env: str) -> bool:
    return _MAZE.match(env) is not None


def pays_only_for_success(env: str) -> bool:
    return is_maze(env) or env.startswith("offrl/KeyToDoor")


def time_limit(spec: EnvSpec) -> int | None:
    return spec.max_episode_steps or (ATARI_TIME_LIMIT if is_atari(spec) else None)


def standard_references(spec: EnvSpec) -> tuple[tuple[float, float] | None, str | None]:
    """The reference returns that papers use for an environment and their label, if it has any."""
    if is_atari(spec) and spec.kwargs["game"] in ATARI_REFERENCES:
        return ATARI_REFERENCES[spec.kwargs["game"]], "random and human play, as in the DT paper"
    if not spec.namespace and spec.name in D4RL_REFERENCES:
        return D4RL_REFERENCES[spec.name], f"D4RL's {spec.name}"
    return None, None
