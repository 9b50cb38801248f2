"""A trial as a GIF or an MP4."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

from lightmeta.deploy.agent import DeployedAgent
from lightmeta.envs.adapters.group import crash_message, mask_of
from lightmeta.envs.family import TaskFamily
from lightmeta.envs.tasks import Task, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.storage.files import publishing
from lightmeta.wording import number

Frames = Iterator[Image.Image]

LEAST_SIZE = 256
# Viewers play a GIF slowly if its frames are shorter than 20 ms.
FASTEST_GIF = 50


class Recorder:
    """Films ``task``. What would prevent that is refused here, before any trial is played."""

    def __init__(self, family: TaskFamily, task: Task, path: Path) -> None:
        self.family, self.task, self.path = family, task, path
        self._write = _writer(path)
        try:
            self._env = family.rendering_env()
            self._begin(self._env)
            self._env.render()
        except ConfigError:
            raise
        except Exception as error:
            screen = "mujoco" in crash_message(error).lower() or "GL" in str(error)
            hint = " Without a screen, MuJoCo needs MUJOCO_GL=egl or osmesa." if screen else ""
            raise ConfigError(f"The env cannot render. {crash_message(error)}.{hint}") from error

    def _begin(self, env: gymnasium.Env) -> tuple[Any, dict[str, Any]]:
        if env.has_wrapper_attr("set_task"):
            env.get_wrapper_attr("set_task")(self.task)
        return env.reset(seed=0)

    def record(self, agent: DeployedAgent, episodes: int) -> None:
        with closing(self._env) as env:
            self._write(self._frames(env, agent, episodes), env.metadata.get("render_fps") or 30, self.path)

    def _frames(self, env: gymnasium.Env, agent: DeployedAgent, episodes: int) -> Frames:
        if agent.needs_task:
            agent.reset(task=task_numbers(self.task))
        limit = self.family.spec().episode_steps
        for episode in range(1, episodes + 1):
            (observation, info), earned = self._begin(env) if episode == 1 else env.reset(), 0.0
            yield _captioned(env, episode, earned)
            for step in range(1, limit + 1):
                mask = mask_of(env, info) if self.family.has_action_mask else None
                observation, reward, terminated, truncated, info = env.step(agent.act(observation, mask))
                truncated = truncated or step == limit
                agent.observe(reward, observation, terminated, truncated)
                earned += np.asarray(reward).item()
                yield _captioned(env, episode, earned)
                if terminated or truncated:
                    break


def _captioned(env: gymnasium.Env, episode: int, earned: float) -> Image.Image:
    image = Image.fromarray(np.asarray(env.render(), dtype=np.uint8)).convert("RGB")
    zoom = max(1, LEAST_SIZE // max(image.size))
    image = image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
    caption = f"episode {episode},  return  {number(earned)}"
    ImageDraw.Draw(image).text((6, 4), caption, "black", font_size=14, stroke_width=2, stroke_fill="white")
    return image


def _writer(path: Path) -> Callable[[Frames, float, Path], None]:
    if path.suffix.lower() == ".gif":
        return _write_gif
    if path.suffix.lower() != ".mp4":
        raise ConfigError(f"--video must end in .gif or .mp4, but is {path}.")
    try:
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise ConfigError("An MP4 needs the video extra: pip install imageio-ffmpeg") from None
    return _write_mp4


def _write_gif(frames: Frames, rate: float, path: Path) -> None:
    stride = int(np.ceil(rate / FASTEST_GIF))
    frames, duration = itertools.islice(frames, 0, None, stride), 1000 * stride / rate
    with publishing(path, binary=True) as file:
        next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=duration, loop=0)


def _write_mp4(frames: Frames, rate: float, path: Path) -> None:
    import imageio_ffmpeg

    first = next(frames)
    with tempfile.TemporaryDirectory() as folder:
        encoded = Path(folder, "trial.mp4")
        settings = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        with closing(imageio_ffmpeg.write_frames(encoded, first.size, **settings)) as encoder:
            encoder.send(None)
            for frame in itertools.chain([first], frames):
                encoder.send(frame.tobytes())
        with publishing(path, binary=True) as file:
            file.write(encoded.read_bytes())
