"""Filming one episode."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio

from offrl.envs.making import make_env
from offrl.envs.task import Task
from offrl.runtime.errors import OffrlError, missing_extra
from offrl.runtime.files import built_aside, require_replaceable

MOST_FRAMES_PER_SECOND = 30
MARK = "Filmed by offrl"
PLANE = 0
"""MuJoCo's number for that kind of shape."""


def film_path(video: str | os.PathLike[str] | None) -> Path | None:
    """Refuse what cannot be written, and set up drawing without a display."""
    if video is None:
        return None
    path = Path(video).expanduser()
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise OffrlError(f"{path}: a video's name must end in .mp4 or .gif.")
    require_replaceable(path, MARK.encode())
    if path.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise missing_extra("Writing .mp4, unlike .gif,", "video")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    return path


def _follow_the_body(env: Any) -> None:
    """MuJoCo's default camera stands still, and a good policy leaves its view in a second."""
    if not hasattr(env, "mujoco_renderer"):
        return
    model = env.model
    for camera in range(model.ncam):
        if model.camera(camera).name == "track":
            env.mujoco_renderer.camera_id = camera
            # Draw the floor without end, as physics treats it; shadows cost most of a frame.
            floors = model.geom_type == PLANE
            model.mat_texrepeat[model.geom_matid[floors]] = 0.5
            model.mat_texuniform[model.geom_matid[floors]] = True
            model.geom_size[floors, :2] = 0
            model.light_castshadow[:] = model.mat_reflectance[:] = 0


class _Filmed(gym.Wrapper):
    def __init__(self, env: gym.Env, on_frame: Callable[[Any], None], stride: int) -> None:
        super().__init__(env)
        self.on_frame, self.stride, self.steps = on_frame, stride, 0

    def step(self, action: Any) -> Any:
        if self.steps % self.stride == 0:
            try:
                frame = self.env.render()
            except gym.error.DependencyNotInstalled as error:
                raise missing_extra("Drawing this environment", "video") from error
            except Exception as error:  # OpenGL fails in many ways
                raise OffrlError(
                    f"Cannot draw the environment ({error}). With no display, MuJoCo needs EGL: "
                    "on Debian, the packages libegl1 and libgl1-mesa-dri."
                ) from error
            self.on_frame(frame)
        self.steps += 1
        return self.env.step(action)


@contextmanager
def filmed_env(task: Task, path: Path) -> Iterator[gym.Env]:
    """The task's environment, whose steps are written to `path` at their real speed."""
    with make_env(task) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise OffrlError(f"{task.env} cannot draw itself, so it cannot be filmed.")
        rate = plain.metadata.get("render_fps") or MOST_FRAMES_PER_SECOND
    stride = max(1, round(rate / MOST_FRAMES_PER_SECOND))
    options: dict[str, Any] = {"fps": rate / stride, "macro_block_size": 2}
    options["output_params"] = ["-metadata", f"comment={MARK}"]
    if path.suffix.lower() == ".gif":
        options = {"duration": 1000 * stride / rate, "loop": 0, "comment": MARK}
    # FFmpeg is started by fork and exec, which JAX's threads do not disturb.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "subprocess")
    with (
        built_aside(path) as staging,
        make_env(task, "rgb_array") as env,
        imageio.get_writer(staging, mode="I", **options) as writer,
    ):
        _follow_the_body(env.unwrapped)
        yield _Filmed(env, writer.append_data, stride)
