"""`paceline evaluate --video`: envs whose every frame goes to a video file."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from paceline.extras import require
from paceline.outputs import output_file
from paceline_actors.envs import Env, EnvSource
from paceline_core.errors import InputError
from paceline_core.settings.groups import EnvSettings

_H264 = {"codec": "libx264", "quality": 7, "macro_block_size": 2}
_GIF = {"codec": "gif", "quality": None, "macro_block_size": 1, "pix_fmt_out": "rgb8"}
_FORMATS: dict[str, dict[str, Any]] = {".mp4": _H264, ".gif": _GIF}
_USUAL_FPS = 30
_HOW = 'the env must take render_mode="rgb_array", and its render() give bytes [height, width, 3]'


@contextlib.contextmanager
def filmed(settings: EnvSettings, path: Path) -> Iterator[EnvSource]:
    """A source of envs. The file is there once the block has ended well."""
    require("video", "--video")
    with output_file(path, _FORMATS) as partial, contextlib.closing(_Film(partial)) as film:
        if not (source := _FilmedSource(settings, film)).has_plain_form:
            raise InputError(f"--video: {settings.env} has only a vector form")
        yield source


class _Film:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoder: Generator[None, Any, None] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, frame: Any, fps: float) -> None:
        import imageio_ffmpeg

        frame = np.ascontiguousarray(frame)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise InputError(f"--video: {_HOW}")
        if self._encoder is None:
            self._shape, options = frame.shape, _FORMATS[self._path.suffix]
            size = frame.shape[1], frame.shape[0]
            self._encoder = imageio_ffmpeg.write_frames(
                self._path, size, fps=fps, ffmpeg_log_level="error", **options
            )
            next(self._encoder)
        if frame.shape != self._shape:
            raise InputError(f"--video: frames change in shape, {self._shape} to {frame.shape}")
        self._encoder.send(frame)

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()


class _FilmedSource(EnvSource):
    def __init__(self, settings: EnvSettings, film: _Film) -> None:
        super().__init__(settings)
        config = settings.env_config | {"render_mode": "rgb_array"}
        self._rendering = EnvSource(settings.model_copy(update={"env_config": config}))
        self._film = film

    def make(self, worker_index: int = 0, env_index: int = 0) -> Env:
        try:
            env = self._rendering.make(worker_index, env_index)
        except TypeError:  # it takes no render_mode, and may draw without one
            env = super().make(worker_index, env_index)
        return _Camera(env, self._film)


class _Camera(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, film: _Film) -> None:
        super().__init__(env)
        self._film = film

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**arguments)
        if "seed" in arguments:  # the others follow an episode's end, and are never played
            self._shoot()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        try:
            frame = self.env.render()
        except NotImplementedError:
            frame = None
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"--video: {error}") from error
        self._film.add(frame, self.metadata.get("render_fps") or _USUAL_FPS)
