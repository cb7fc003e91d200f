"""`paceline evaluate --video`: envs whose every frame goes to a video file."""

import contextlib
import ctypes.util
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from paceline.storage.files import output_file
from paceline.system.machine import require
from paceline_actors.envs.games import Game, Turn
from paceline_actors.envs.layers import Env
from paceline_actors.envs.source import EnvSource
from paceline_core.errors import InputError, RunError
from paceline_core.settings.env import EnvSettings

_FORMATS = {
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p"],  # as players need it
    ".gif": [],
}
_USUAL_FPS = 30


@contextlib.contextmanager
def video_file(path: Path) -> Iterator["VideoWriter"]:
    """The file appears only if the block succeeds. The env may change directory meanwhile."""
    require("video", "--video")
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    with output_file(path, _FORMATS) as partial, contextlib.closing(VideoWriter(partial)) as writer:
        yield writer
        writer.finish()


class VideoWriter:
    """Pipes frames to ffmpeg, which starts at the first one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ffmpeg: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, frame: Any, fps: float) -> None:
        array = np.asarray(frame)
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
            found = "nothing" if frame is None else f"{array.dtype} {list(array.shape)}"
            wanted = 'under render_mode="rgb_array" it must give uint8 [height, width, 3]'
            raise InputError(f"--video: the env's render() gives {found}; {wanted}")
        if self._ffmpeg is None:
            self._shape, self._ffmpeg = array.shape, self._start(array.shape, fps)
        if array.shape != self._shape:
            raise InputError(f"--video: frames change in shape, {self._shape} to {array.shape}")
        assert self._ffmpeg.stdin is not None
        try:
            self._ffmpeg.stdin.write(array.tobytes())
        except BrokenPipeError:
            self.finish()  # which says why

    def finish(self) -> None:
        ffmpeg, self._ffmpeg = self._ffmpeg, None
        if ffmpeg is not None:
            ffmpeg.communicate()
            if ffmpeg.returncode:
                raise RunError(f"--video: ffmpeg failed with status {ffmpeg.returncode}")

    def close(self) -> None:
        if self._ffmpeg is not None:
            self._ffmpeg.kill()
            self._ffmpeg.communicate()

    def _start(self, shape: tuple[int, ...], fps: float) -> subprocess.Popen[bytes]:
        from imageio_ffmpeg import get_ffmpeg_exe

        raw = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {fps}".split()
        command = [get_ffmpeg_exe(), "-loglevel", "error", "-xerror", *raw, "-i", "-"]
        command += [*_FORMATS[self._path.suffix], self._path]
        return subprocess.Popen(command, stdin=subprocess.PIPE)


class VideoEnvSource(EnvSource):
    """Makes envs that render each step of their first `episodes` into a video."""

    def __init__(
        self, settings: EnvSettings, seed: int, writer: VideoWriter, episodes: int
    ) -> None:
        super().__init__(settings, seed)
        config = settings.env_config | {"render_mode": "rgb_array"}
        self._rendering = EnvSource(settings.model_copy(update={"env_config": config}), seed)
        self._writer = writer
        self._episodes = episodes

    def make_any(self, worker_index: int = 0, env_index: int = 0) -> Env | Game:
        try:
            env = self._rendering.make_any(worker_index, env_index)
        except TypeError:  # it takes no render_mode, and may draw without one
            env = super().make_any(worker_index, env_index)
        if "mujoco" in sys.modules:
            _render_mujoco_offscreen()
        if isinstance(env, Game):
            return _FilmedGame(env, self._writer, self._episodes)
        return _RecordFrames(env, self._writer)


def _render_mujoco_offscreen() -> None:
    """Left to itself, gymnasium opens a hidden window, and without a screen MuJoCo then aborts."""
    if sys.platform != "linux" or any(map(os.getenv, ["MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"])):
        return
    for backend, library in {"egl": "EGL", "osmesa": "OSMesa"}.items():
        if ctypes.util.find_library(library):
            os.environ["MUJOCO_GL"] = backend
            return
    raise InputError("--video needs EGL to draw MuJoCo without a screen: apt install libegl1")


class _RecordFrames(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, writer: VideoWriter) -> None:
        super().__init__(env)
        self._writer = writer

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**arguments)
        if "seed" in arguments:  # the others follow an episode's end, and are never played
            _film(self.env, self._writer)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        _film(self.env, self._writer)
        return result


class _FilmedGame(Game):
    """Games after the first `games` are against a further opponent, and are left out."""

    def __init__(self, game: Game, writer: VideoWriter, games: int) -> None:
        vars(self).update(vars(game))
        self._game, self._writer, self._games_left = game, writer, games

    def reset(self, seed: int | None = None) -> list[Turn]:
        self._games_left -= 1
        return self._filmed(self._game.reset(seed))

    def step(self, actions: Mapping[str, Any]) -> list[Turn]:
        return self._filmed(self._game.step(actions))

    def _filmed(self, turns: list[Turn]) -> list[Turn]:
        self.over = self._game.over
        if self._games_left >= 0:
            _film(self.env, self._writer)
        return turns


def _film(env: Any, writer: VideoWriter) -> None:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"--video: {error}") from error
    writer.add(frame, getattr(env, "metadata", {}).get("render_fps") or _USUAL_FPS)
