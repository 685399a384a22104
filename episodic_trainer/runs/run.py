"""The epoch loop."""

import collections
import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gin
import numpy as np

from episodic_trainer.data.archive import Path
from episodic_trainer.data.config import configurable
from episodic_trainer.data.errors import DivergenceError, UsageError, check_count, suggestion
from episodic_trainer.data.protocols import Metrics
from episodic_trainer.runs.configs import unread_bindings, unwritable_bindings
from episodic_trainer.runs.folder import RunFolder
from episodic_trainer.runs.progress import Progress

_COLLECTION, _EVALUATION = range(2)
_QUICK_SAVE_SECONDS = 0.25
_SAVING_SHARE = 0.04


@configurable
class Run:
    """Collects, trains, evaluates and saves, epoch by epoch. On a folder with checkpoints, it resumes.

    Args:
        trainer: A trainer, or a dict of them, which all receive the same episodes.
        network: A network, or a dict with the same keys. The two functions then get a dict of predictors.
        collect_fn: `(predictor, seed) -> episodes`, called before each epoch's training; or `None`.
        output_dir: Where the config, the metrics and the checkpoints go.
        evaluate_fn: `(predictor, seed) -> dict`, called after training. Its numbers are logged as 'eval/...'.
        n_epochs: The total, including those done before a resume.
        seed: From which each call's seed is derived, together with the epoch.
        fill_fn: `(trainer) -> None`, called once before the first epoch to add stored episodes.
        evaluate_every: Epochs between evaluations. The first and the last are always evaluated.
        goal: Ends the run once all these metrics reach these values: `{'eval/return_mean': 495}`.
        keep_checkpoints: How many of the latest to keep.
        progress: Whether to show a bar, or print a line an epoch.

    Attributes:
        epoch: The epochs done.
        history: Their metrics.
    """

    def __init__(
        self,
        trainer: Any,
        network: Any,
        collect_fn: Callable[[Any, int], Iterable[Any]] | None,
        output_dir: Path,
        *,
        evaluate_fn: Callable[[Any, int], Metrics] | None = None,
        n_epochs: int = 10,
        seed: int = 0,
        fill_fn: Callable[[Any], None] | None = None,
        evaluate_every: int = 1,
        goal: dict[str, float] | None = None,
        keep_checkpoints: int = 2,
        progress: bool = True,
    ) -> None:
        self.trainer, self.network, self.folder = trainer, network, RunFolder(output_dir)
        self._trainers, self._networks = (
            each if isinstance(each, dict) else {'': each} for each in (trainer, network)
        )
        if set(self._trainers) != set(self._networks):
            raise UsageError(
                f'The trainers are named {list(self._trainers)}, but the networks {list(self._networks)}. '
                'Give one of each, or two dicts with the same keys.'
            )
        if not (
            goal is None
            or (isinstance(goal, dict) and all(isinstance(v, int | float) for v in goal.values()))
        ):
            raise UsageError(
                f"goal must be a dict of numbers, such as {{'eval/return_mean': 495}}, not {goal!r}."
            )
        self._collect_fn, self._evaluate_fn, self._fill_fn = collect_fn, evaluate_fn, fill_fn
        self.n_epochs, self._seed = check_count('n_epochs', n_epochs), check_count('seed', seed, 0)
        self._evaluate_every = check_count('evaluate_every', evaluate_every)
        self._keep = check_count('keep_checkpoints', keep_checkpoints)
        self._goal, self._show_progress = goal, progress
        self.epoch = 0
        self.history: list[dict[str, Any]] = []
        self._predictor: Any = None
        self._seconds: Metrics = collections.defaultdict(float)
        self._next_save = 0.0

    def run(self) -> dict[str, Any]:
        """Runs the epochs that remain, and returns the last one's metrics."""
        with self.folder.locked():
            self._start()
            first = self.epoch + 1
            with contextlib.closing(Progress(self.epoch, self.n_epochs, self._show_progress)) as progress:
                while not self._is_over():
                    metrics = self._run_epoch()
                    self.epoch += 1
                    self.history.append(metrics)
                    self.folder.append_metrics(metrics)
                    self._save()
                    progress.update(metrics)
                    if self.epoch == first == 1:
                        self._check_after_first_epoch(metrics)
        return self.history[-1] if self.history else {}

    @property
    def reached_goal(self) -> bool:
        """Whether the latest epoch meets `goal`."""
        latest = self.history[-1] if self.history else {}
        goal = self._goal or {}
        return bool(goal) and all(
            latest.get(name) is not None and latest[name] >= goal[name] for name in goal
        )

    def _is_over(self) -> bool:
        return self.epoch >= self.n_epochs or self.reached_goal

    def _start(self) -> None:
        if left_out := unwritable_bindings():
            warnings.warn(f'config.gin cannot hold the values of {", ".join(left_out)}.', stacklevel=3)
        self.folder.write_config(gin.config_str())
        self._predictor = None
        if self.folder.checkpoints():
            state = self.folder.read_checkpoint()
            if set(state['networks']) != set(self._networks):
                raise UsageError(
                    f'{self.folder.path} holds a run of other networks: {list(state["networks"])}.'
                )
            for name, network in self._networks.items():
                network.set_state(state['networks'][name])
                self._trainers[name].set_state(state['trainers'][name])
            self.epoch = state['epoch']
        elif self._fill_fn is not None:
            with self._timed('fill'):
                self._fill_fn(self.trainer)
        self.history = self.folder.keep_metrics(self.epoch)

    def _run_epoch(self) -> dict[str, Any]:
        epoch = self.epoch + 1
        metrics: dict[str, Any] = {'epoch': epoch}
        if self._collect_fn is not None:
            metrics |= _prefixed(
                self._collect(self._collect_fn, self._derived_seed(epoch, _COLLECTION)), 'collect'
            )
        self._predictor = None
        for name, trainer in self._trainers.items():
            with self._timed('train'):
                metrics |= _prefixed(self._train(trainer, name), 'train', name)
            with self._timed('validate'):
                metrics |= _prefixed(trainer.validate(self._networks[name]), 'valid', name)
            metrics |= _prefixed(trainer.statistics(), 'replay', name)
        if self._evaluate_fn is not None and (
            epoch in (1, self.n_epochs) or epoch % self._evaluate_every == 0
        ):
            predictor = self._current_predictor()
            with self._timed('evaluate'):
                metrics |= _prefixed(
                    self._evaluate_fn(predictor, self._derived_seed(epoch, _EVALUATION)), 'eval'
                )
        metrics |= _prefixed(self._seconds | {'epoch': sum(self._seconds.values())}, 'time')
        self._seconds.clear()
        return metrics

    def _collect(self, collect_fn: Callable[[Any, int], Iterable[Any]], seed: int) -> Metrics:
        predictor = self._current_predictor()
        returns: list[Any] = []
        solved: list[Any] = []
        with self._timed('collect'):
            episodes = collect_fn(predictor, seed)
            if not isinstance(episodes, Iterable):
                raise UsageError(
                    f'collect_fn must return a list of episodes, but it returned {episodes!r:.80}.'
                )
            for episode in episodes:
                for trainer in self._trainers.values():
                    trainer.add_episode(episode)
                returns.append(getattr(episode, 'return_', None))
                solved.append(getattr(episode, 'solved', None))
        means = {'return_mean': returns, 'solved_rate': solved}
        return {'episodes': len(returns)} | {
            k: float(np.mean(v)) for k, v in means.items() if v and None not in v
        }

    def _train(self, trainer: Any, name: str) -> Metrics:
        try:
            return trainer.train_epoch(self._networks[name])
        except DivergenceError as error:
            saved = self.folder.checkpoints()
            kept = f'The last good checkpoint is {saved[0]}.' if saved else 'No epoch had been saved yet.'
            which = f" of network '{name}'" if name else ''
            raise DivergenceError(
                f'Training{which} stopped in epoch {self.epoch + 1}. {error}\n{kept}'
            ) from None

    def _current_predictor(self) -> Any:
        if self._predictor is None:
            with self._timed('predictor'):
                predictors = {name: network.predictor() for name, network in self._networks.items()}
            self._predictor = predictors if isinstance(self.network, dict) else predictors['']
        return self._predictor

    def _derived_seed(self, epoch: int, purpose: int) -> int:
        return int(np.random.default_rng([self._seed, epoch, purpose]).integers(2**31))

    def _save(self) -> None:
        """Saves after every epoch if that is quick, and otherwise as often as keeps its share small."""
        start = time.perf_counter()
        if start < self._next_save and not self._is_over():
            return
        with self._timed('save'):
            state = {
                'epoch': self.epoch,
                'networks': {name: network.get_state() for name, network in self._networks.items()},
                'trainers': {name: trainer.get_state() for name, trainer in self._trainers.items()},
            }
            self.folder.write_checkpoint(state, self._keep)
        seconds = time.perf_counter() - start
        self._next_save = start + seconds / _SAVING_SHARE if seconds > _QUICK_SAVE_SECONDS else 0.0

    def _check_after_first_epoch(self, metrics: dict[str, Any]) -> None:
        if unread := unread_bindings():
            warnings.warn(
                f'Nothing has read these bindings, so they had no effect: {", ".join(unread)}.', stacklevel=3
            )
        for name, value in metrics.items():  # Without new episodes, this will never change.
            if (
                self._collect_fn is None
                and name.startswith('train/')
                and name.endswith('/loss')
                and value == 0
            ):
                warnings.warn(
                    f'{name} is exactly 0: either every row is masked out, as by mask_solved when no episode '
                    'is '
                    'solved, or the targets are what the head began with.',
                    stacklevel=3,
                )
        for name in self._goal or {}:
            if name not in metrics:
                warnings.warn(
                    f"The goal '{name}' is not a metric of this run.{suggestion(name, metrics)}", stacklevel=3
                )

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start


def _prefixed(metrics: Any, *prefixes: str) -> dict[str, Any]:
    """Returns the metrics as plain numbers under longer names."""
    prefix = ''.join(f'{each}/' for each in prefixes if each)
    if not isinstance(metrics, dict) or not all(np.size(v) == 1 and np.isreal(v) for v in metrics.values()):
        raise UsageError(f"The '{prefix}' metrics must be a dict of numbers, but they are {metrics!r:.200}.")
    return {f'{prefix}{name}': np.asarray(value).item() for name, value in metrics.items()}
