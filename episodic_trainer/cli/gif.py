"""Filming an experiment's agent as an animated GIF. Importing this module imports Gymnasium."""

import contextlib
import dataclasses
import pathlib
import warnings
from typing import Any

import gymnasium
import numpy as np

from episodic_trainer.config.active import bind
from episodic_trainer.config.scopes import scope
from episodic_trainer.core.errors import UsageError
from episodic_trainer.runs.experiment import Experiment, Predictors
from episodic_trainer.support.archive import Path, replacing
from episodic_trainer.support.imports import import_extra, without_greetings

MAX_FRAMES = 2000
_PAUSE_MS = 800
_SHORTEST_MS = 20  # Viewers show shorter frames for 100 ms.


class _Camera(gymnasium.wrappers.RenderCollection):
    """Keeps frames small. It extends that wrapper because planners know to leave that out of their copies."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._pillow = import_extra('PIL.Image', 'formats', 'Saving a GIF')
        self._duration = max(_SHORTEST_MS, round(1000 / (env.metadata.get('render_fps') or 10)))
        self.images: list[Any] = []
        self.durations: list[int] = []
        self.is_cut = False

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self._shoot(pause=True)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._shoot(pause=result[2] or result[3])
        return result

    def _shoot(self, pause: bool) -> None:
        self.is_cut = len(self.images) == MAX_FRAMES
        if self.is_cut:
            return
        try:
            with contextlib.nullcontext() if self.images else without_greetings():
                frame = np.asarray(self.env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f'The environment needs a missing package to render: {error}') from error
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
            raise UsageError(
                f'A GIF needs render() to return a uint8 picture, but it gave {frame.dtype} of shape '
                f'{frame.shape}.'
            )
        self.images.append(self._pillow.fromarray(frame).convert('RGB').quantize())
        self.durations.append(max(_PAUSE_MS * pause, self._duration))


def save_gif(experiment: Experiment, predictor: Predictors, path: Path, seed: int, n_episodes: int) -> None:
    """Plays the first episodes of the evaluation with this seed, one after another, into a GIF."""
    file = pathlib.Path(path).expanduser()
    if file.suffix.lower() != '.gif' or file.is_dir():
        raise UsageError(f'--gif needs a file name that ends in .gif, but it is {file}.')
    camera = _Camera(_rendering_env(experiment))
    dataclasses.replace(experiment, env=lambda: camera, n_envs=1).evaluate(predictor, seed, n_episodes)
    if camera.is_cut:
        warnings.warn(f'The GIF holds only the first {MAX_FRAMES:,} frames.', stacklevel=1)
    first, *rest = camera.images
    with replacing(file) as content:
        first.save(content, 'GIF', save_all=True, append_images=rest, duration=camera.durations, loop=0)


def _rendering_env(experiment: Experiment) -> Any:
    env = experiment.make_env()
    if getattr(env, 'render_mode', None) == 'rgb_array':
        return env
    modes = list(getattr(env, 'metadata', {}).get('render_modes', ()))
    env.close()
    if 'rgb_array' not in modes:
        raise UsageError(
            f"A GIF needs the render mode 'rgb_array', but the environment has {modes or 'none'}."
        )
    bind({'filming/episodic_trainer.make_env.render_mode': 'rgb_array'})
    with scope('filming'):
        env = experiment.make_env()
    env.unwrapped.render_mode = 'rgb_array'  # For a function that does not go through make_env.
    return env
