"""The epoch loop."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from episodic_trainer.collection.collector import Collector, InGroups
from episodic_trainer.config.inheritance import naming_inherited
from episodic_trainer.config.own_config import present_config
from episodic_trainer.config.ownership import calls_unnoted, note_given
from episodic_trainer.config.registry import MayChange, MayChangeInRun, configurable
from episodic_trainer.core.errors import DivergenceError, UsageError, check_count, check_range, wrong_value
from episodic_trainer.core.protocols import Learner, Metrics, Stateful, require
from episodic_trainer.replay.service.client import ReplayService
from episodic_trainer.runs.callbacks import Callback, EarlyStopping, check_callbacks, stateful_callbacks
from episodic_trainer.runs.checkpointer import Checkpointer
from episodic_trainer.runs.collected import Collected
from episodic_trainer.runs.deadline import Deadline
from episodic_trainer.runs.directions import Direction
from episodic_trainer.runs.folder.config_record import ConfigRecord
from episodic_trainer.runs.folder.data_intake import DataIntake, WithoutFileRows
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.int8_play import int8_play
from episodic_trainer.runs.interruption import Interruption
from episodic_trainer.runs.metrics import Stopwatch, prefixed
from episodic_trainer.runs.mistakes import point_out_mistakes
from episodic_trainer.runs.monitor import Monitor
from episodic_trainer.runs.player import Player
from episodic_trainer.runs.progress import ProgressDisplay
from episodic_trainer.runs.resumes import choose_best_again, show_changes, take_in_new_data
from episodic_trainer.runs.schedules.position import at_last_stage
from episodic_trainer.runs.schedules.timeline import Timeline
from episodic_trainer.runs.self_rating import SelfRating
from episodic_trainer.runs.tensorboard import TensorBoard
from episodic_trainer.runs.vitals.watch import Vitals
from episodic_trainer.support.archive import Path
from episodic_trainer.support.seeds import derived_seed, seeded_globals

_COLLECTION, _EVALUATION, _GLOBALS, _NEW_DATA, _RATING = range(5)


class Trainer(Stateful, Protocol):
    """What a run needs of a trainer, such as `SupervisedTrainer`. Each epoch calls these methods in order."""

    def add_episode(self, episode: Any, /) -> object:
        """Takes in one collected `episode`."""

    def train_epoch(self, network: Any, /) -> Metrics:
        """Trains the `network` for one epoch, and returns metrics that are logged as 'train/...'."""

    def validate(self, network: Any, /) -> Metrics:
        """Returns metrics of the `network` on held-out data, if any, which are logged as 'valid/...'."""

    def statistics(self) -> Mapping[str, float]:
        """Returns numbers about the stored data, which are logged as 'replay/...'."""


@configurable
class Run:
    """Collects, trains, evaluates and saves, epoch by epoch. On a folder with checkpoints, it resumes.

    Args:
        trainer: A trainer, or a dict of them, which all receive the same episodes.
        network: A network, or a dict with the same keys. `collect_fn` and `evaluate_fn` then get a dict of
            predictors.
        collect_fn: A function `(predictor, seed) -> episodes`, which is called before each epoch's training.
            `None` collects nothing.
        output_dir: The folder for the config, the metrics and the checkpoints.
        evaluate_fn: A function `(predictor, seed) -> dict`, which is called after training. Its numbers are
            logged as 'eval/...'.
        n_epochs: The total number of epochs, including those done before a resume. With `None` the run goes
            on for its `minutes`, or without those until it no longer improves.
        minutes: A time limit for each call of `run`. It stops early enough to evaluate and save its last
            epoch within the limit.
        seed: The seed from which those of `collect_fn`, `evaluate_fn`, `random` and `np.random` are derived
            in each epoch.
        fill_fn: A function `(trainer) -> None`, which is called once before the first epoch to add stored
            episodes.
        evaluate_every: The number of epochs between evaluations. The first and the last epoch are always
            evaluated.
        rating: In self-play, a `SelfRating` that rates the network against its earlier versions at each
            evaluation.
        goal: The run ends once all these metrics reach these values, as in `{'eval/return_mean': 495}`. A
            metric that is better when lower, such as a loss, must fall to its value.
        collect_episodes: How many episodes to collect in each epoch. `collect_fn` is then called with one
            seed after another until there are enough, and workers share those calls.
        collect_steps: In place of `collect_episodes`: how many environment steps to collect in each epoch.
            Episodes are kept whole, so it may collect more.
        collect_precision: 'float32', 'int8' or 'auto'. With 'int8', collecting uses
            `network.predictor(precision='int8')` in each epoch in which that agrees with the exact predictor.
            Evaluations and ratings stay exact. 'auto' does the same without warnings, on a processor with
            8-bit dot products.
        predictor_runtime: The `runtime` of the predictors that play. 'jax' runs a jitted function on the
            network's own device, and `None` uses LiteRT where it can.
        workers: How many worker processes collect. With 0 this process does. The number changes no result.
        ray_address: The address of a Ray cluster to run the workers on; 'local' starts one. With `workers=0`,
            it gets a worker for each CPU.
        worker_timeout: The seconds after which a worker's call counts as stuck, and is made again by a new
            worker. By default 30 times the longest call so far, and at least 10 minutes.
        asynchronous: Whether workers collect the next epoch during this one's training. Their network is then
            an epoch older, and a resumed run differs from an uninterrupted one.
        callbacks: `Callback`s, or functions `(run, metrics)` to call after each epoch.
        best_metric: The name of the metric that chooses the best epoch, whose networks are kept. By default
            the evaluation's return, or failing that the validation loss, the collected return or the training
            loss.
        directions: 'min' or 'max' for metrics whose names do not say which is better, as in
            `{'eval/gap': 'min'}`. It holds for `goal`, `best_metric`, `EarlyStopping`, reports and sweeps. In
            the first three, a '-' before a name also says 'min'.
        keep_checkpoints: How many of the latest checkpoints to keep.
        checkpoint_share: The largest fraction of the run's time to spend on checkpoints. Slow saves are made
            less often to stay within it, and 1 saves every epoch.
        progress: Whether to show progress: a bar on a terminal, and otherwise a line for each epoch.
        tensorboard: Whether to write the metrics for TensorBoard too.

    Attributes:
        epoch: The number of epochs done.
        history: The metrics of each of those epochs.
        is_stopped: Whether `stop` has ended the run.
    """

    def __init__(
        self,
        trainer: Trainer | Mapping[str, Trainer],
        network: Learner | Mapping[str, Learner],
        collect_fn: Callable[[Any, int], Iterable[Any]] | InGroups | None,
        output_dir: Path,
        *,
        evaluate_fn: Callable[[Any, int], Metrics] | InGroups | None = None,
        n_epochs: MayChange[int | None] = 10,
        minutes: MayChange[float | None] = None,
        seed: int = 0,
        fill_fn: Callable[[Any], None] | None = None,
        evaluate_every: int = 1,
        rating: MayChangeInRun[SelfRating | None] = None,
        goal: MayChange[dict[str, float] | None] = None,
        collect_episodes: int | None = None,
        collect_steps: int | None = None,
        collect_precision: MayChange[str] = 'float32',
        predictor_runtime: MayChange[str | None] = None,
        workers: MayChange[int] = 0,
        ray_address: MayChange[str | None] = None,
        worker_timeout: MayChange[float | None] = None,
        asynchronous: bool = False,
        callbacks: MayChangeInRun[Sequence[Callback | Callable[['Run', dict[str, Any]], Any]]] = (),
        best_metric: str | None = None,
        directions: MayChangeInRun[dict[str, Direction] | None] = None,
        keep_checkpoints: MayChange[int] = 2,
        checkpoint_share: MayChange[float] = 0.04,
        progress: MayChange[bool] = True,
        tensorboard: MayChange[bool] = True,
    ) -> None:
        self.trainer: Any = trainer
        self.network: Any = network
        self.folder = RunFolder(output_dir)
        self._trainers = dict(trainer) if isinstance(trainer, Mapping) else {'': trainer}
        self._networks = dict(network) if isinstance(network, Mapping) else {'': network}
        if set(self._trainers) != set(self._networks):
            raise UsageError(
                f'The trainers are named {list(self._trainers)}, but the networks {list(self._networks)}. '
                'Give one of each, or two dicts with the same keys.'
            )
        collector = None
        if collect_fn is not None:
            collector = Collector(collect_fn, 'collect_fn', collect_episodes, collect_steps)
        self._timed = Stopwatch()
        int8 = int8_play(collect_precision, predictor_runtime, self._trainers)
        self._int8 = int8 if collector else None
        self._player = Player(network, collector, evaluate_fn, self._timed, predictor_runtime, self._int8)
        self._fill_fn = fill_fn
        self.n_epochs = None if n_epochs is None else check_count('n_epochs', n_epochs)
        self.minutes = None if minutes is None else check_range('minutes', minutes)
        self._deadline = Deadline()
        self._seed = check_count('seed', seed, 0)
        self._evaluate_every = check_count('evaluate_every', evaluate_every)
        if not isinstance(rating, SelfRating | None):
            raise wrong_value('rating', 'a SelfRating or None', rating)
        self._rating = rating
        self._n_workers = check_count('workers', workers, 0) or int(asynchronous and ray_address is None)
        self._timeout = None if worker_timeout is None else check_range('worker_timeout', worker_timeout, 1)
        self._ray_address, self._is_asynchronous = ray_address, asynchronous
        self._callbacks = check_callbacks(callbacks)
        self._displays = ([TensorBoard()] if tensorboard else []) + ([ProgressDisplay()] if progress else [])
        watched = [each.metric for each in callbacks if isinstance(each, EarlyStopping)]
        self._monitor = Monitor(goal, best_metric, directions, watched)
        hooks = {
            'collector': collector,
            'collect_fn': collect_fn,
            'evaluate_fn': evaluate_fn,
            'rating': rating,
            'int8': self._int8,
        }
        hooks |= stateful_callbacks(callbacks)
        saved: Mapping[str, Stateful] = self._trainers
        if isinstance(fill_fn, DataIntake):
            saved = {name: WithoutFileRows(each, fill_fn) for name, each in self._trainers.items()}
        self._checkpointer = Checkpointer(
            self.folder, self._networks, saved, hooks, keep_checkpoints, checkpoint_share
        )
        self._vitals = Vitals(self.folder.path, self._trainers, self._networks, collect_fn)
        self._shows_progress = progress
        self._own_config = present_config()
        note_given(trainer, network, collect_fn, evaluate_fn, fill_fn, rating)
        self.epoch = 0
        self.history: list[dict[str, Any]] = []
        self.is_stopped = self._has_begun = self._has_stalled = False

    def run(self, *, started: float | None = None) -> dict[str, Any]:
        """Runs the epochs that remain, and returns the last one's metrics.

        Args:
            started: The `time.monotonic()` from which `minutes` count. By default it is now.
        """
        self._deadline = Deadline(self.minutes, started)
        interruption = Interruption(self._has_unsaved_epochs)
        with (
            self._own_config(),
            naming_inherited(),
            interruption,
            self.folder.locked(),
            contextlib.ExitStack() as stack,
        ):
            self._start()
            if (self._n_workers or self._ray_address is not None) and not self._is_over():
                stack.enter_context(
                    self._player.on_workers(self._n_workers, self._ray_address, self._timeout)
                )
            for callback in (*self._callbacks, *self._displays):
                _notify(callback.on_start, self)
                stack.callback(_notify, callback.on_end, self)
            first = self.epoch + 1
            self._deadline.begin(self.history)
            while self._has_unsaved_epochs() or not (self._is_over() or interruption.signal):
                with seeded_globals(derived_seed(self._seed, self.epoch + 1, _GLOBALS)):
                    with self._timeline.next_epoch():
                        metrics = self._run_epoch()
                    self._record(metrics)
                with self._timed('save'):
                    self._config.update(self._player.reads)
                    self._checkpointer.save(self._progress(), self._is_over() or bool(interruption.signal))
                if self.epoch == first:
                    point_out_mistakes(self.history, self._monitor, self._player, self._config, self._fill_fn)
            if self._is_over() and self.history and not interruption.signal:
                self._vitals.conclude(self.history[-1], self._player.current_predictor, self.minutes)
        return self.history[-1] if self.history else {}

    def stop(self) -> None:
        """Makes this epoch the last. The run stays stopped until it is given more `n_epochs`."""
        self.is_stopped = True

    @property
    def ending(self) -> Literal['goal', 'stopped', 'epochs', 'time', 'no improvement'] | None:
        """Why the run is over; `None` while it is not."""
        if self.reached_goal:
            return 'goal'
        if self.is_stopped:
            return 'stopped'
        if self.n_epochs is not None and self.epoch >= self.n_epochs:
            return 'epochs'
        if self._deadline.is_near:
            return 'time'
        return 'no improvement' if self._has_stalled else None

    @property
    def reached_goal(self) -> bool:
        """Whether the latest epoch meets `goal`."""
        return bool(self.history) and self._monitor.meets_goal(self.history[-1])

    @property
    def best_metric(self) -> str | None:
        """The metric that decides which epoch is the best."""
        return self._monitor.best_metric

    def score(self, metric: str | None, metrics: dict[str, Any]) -> float | None:
        """Returns a metric's value, negated if lower is better; `None` if it is missing or not finite.

        Args:
            metric: The metric's name. A '-' before it says that lower is better.
            metrics: One epoch's metrics, such as an entry of `history`.
        """
        return self._monitor.directions.score(metric, metrics)

    def _has_unsaved_epochs(self) -> bool:
        return self.epoch > self._checkpointer.saved_epoch

    def _is_over(self) -> bool:
        return self.ending is not None

    def _is_evaluated(self, epoch: int) -> bool:
        return epoch == self.n_epochs or self._is_always_evaluated(epoch)

    def _is_always_evaluated(self, epoch: int) -> bool:
        return epoch == 1 or epoch % self._evaluate_every == 0

    def _check_for_plateau(self) -> None:
        if self.n_epochs is None and self.minutes is None:
            evaluated = [metrics for metrics in self.history if self._is_always_evaluated(metrics['epoch'])]
            self._has_stalled = self._monitor.has_stalled(self._timeline.of_present_stage(evaluated))

    def _start(self) -> None:
        for network in self._networks.values():
            require(network, Stateful, "Saving a run's network")
        self._timed.read()
        self._player.forget_predictor()
        self._has_stalled = False
        state = self._checkpointer.start()
        self._config = ConfigRecord(self.folder, state, self._networks)
        self._monitor.find_directions(self._networks, self.folder.path if state else None)
        if state:
            self._restore(state)
        elif self._has_begun:
            raise UsageError(
                f'This run has begun before, and {self.folder.path} has no checkpoint to take its trainer '
                'and network back to. Make them and the Run anew.'
            )
        self._config.write()
        self._monitor.directions.write(self.folder.path)
        self.history = self.folder.roll_back(self.epoch)
        self._timeline = Timeline(state, self.history, self._is_asynchronous)
        if 'best' not in state:
            for metrics in self.history:
                self._monitor.offer(metrics)
        self._check_for_plateau()
        if self.history and not (self._is_over() or self._is_evaluated(self.history[-1]['epoch'])):
            # That epoch is no longer the last, so an unbroken run would not have evaluated it.
            last = self.history[-1].items()
            self.history[-1] = {k: v for k, v in last if not k.startswith(('eval/', 'rating/'))}
            self.folder.write_metrics(self.history)
        self._has_begun = True
        show_changes(self._config.changes, self.epoch, self._is_over(), self._shows_progress)
        if self._monitor.has_turned:
            choose_best_again(self.folder, self.history, self._monitor, self._checkpointer)
            self._checkpointer.save(self._progress(), is_required=True)
        if not self.epoch and self._fill_fn is not None:
            with self._timed('fill'), seeded_globals(derived_seed(self._seed, 0, _GLOBALS)):
                self._fill_fn(self.trainer)

    def _run_epoch(self) -> dict[str, Any]:
        epoch = self.epoch + 1
        metrics: dict[str, Any] = {'epoch': epoch}
        if self._player.collects:
            epochs = [epoch, epoch + 1] if self._is_asynchronous and epoch != self.n_epochs else [epoch]
            seeds = [derived_seed(self._seed, each, _COLLECTION) for each in epochs]
            with self._timed('collect'), self._vitals.collecting(self._player.current_predictor()):
                metrics |= prefixed(self._store(self._player.collect(*seeds)), 'collect')
        if self._rating and self._rating.is_on:
            with self._timed('rate'):
                self._rating.begin(self.epoch, self._networks, self._player.current_predictor())
        self._player.forget_predictor()
        for name, trainer in self._trainers.items():
            with self._timed('train'):
                metrics |= prefixed(self._train(trainer, name), 'train', name)
            if self._int8:
                self._int8.keep_rows(name, self._networks[name])
            with self._timed('validate'):
                metrics |= prefixed(trainer.validate(self._networks[name]), 'valid', name)
            metrics |= prefixed(trainer.statistics(), 'replay', name)
        with self._timed('vitals'):
            metrics |= self._vitals.read(metrics)
        if is_evaluated := self._is_always_evaluated(epoch):
            metrics |= self._evaluate(epoch, metrics)
        metrics |= self._timeline.metrics()
        if self.minutes is not None:
            self._deadline.end_epoch(self._checkpointer.seconds_per_save)
        if not is_evaluated and (epoch == self.n_epochs or self._deadline.is_near):
            metrics |= self._evaluate(epoch, metrics)
        return metrics | prefixed(self._timed.read(), 'time')

    def _evaluate(self, epoch: int, metrics: dict[str, Any]) -> dict[str, Any]:
        def meets_goal(result: Metrics) -> bool:
            return self._monitor.meets_goal(metrics | prefixed(result, 'eval'))

        results: dict[str, Any] = {}
        is_kept = self._is_always_evaluated(epoch)  # More epochs later must equal more from the start.
        with self._deadline.evaluating():
            if self._player.evaluates:
                with self._timed('evaluate'):
                    seed = derived_seed(self._seed, epoch, _EVALUATION)
                    results |= prefixed(result := self._player.evaluate(seed, meets_goal), 'eval')
                    if is_kept and (n_left := self._timeline.n_stages_left) is not None:
                        results |= prefixed(self._player.evaluate_stage(seed) if n_left else result, 'stage')
            if self._rating and self._rating.is_on:
                with self._timed('rate'), at_last_stage():
                    seed, predictor = (
                        derived_seed(self._seed, epoch, _RATING),
                        self._player.current_predictor(),
                    )
                    rating = self._rating.rate(epoch, self._networks, predictor, seed, is_kept)
                    results |= prefixed(rating, 'rating')
        return results

    def _store(self, episodes: Iterable[Any]) -> Metrics:
        collected = Collected()
        with contextlib.ExitStack() as batches:
            for trainer in self._trainers.values():
                if isinstance(store := getattr(trainer, 'replay_buffer', None), ReplayService):
                    batches.enter_context(store.batched())
            for episode in episodes:
                with self._timed('store'):
                    for trainer in self._trainers.values():
                        trainer.add_episode(episode)
                if self._rating:
                    self._rating.observe(episode)
                collected.add(episode)
                self._vitals.add(episode)
        return collected.metrics()

    def _train(self, trainer: Trainer, name: str) -> Metrics:
        try:
            return trainer.train_epoch(self._networks[name])
        except DivergenceError as error:
            saved = self.folder.checkpoints.files()
            kept = f'The last good checkpoint is {saved[0]}.' if saved else 'No epoch had been saved yet.'
            which = f" of network '{name}'" if name else ''
            raise DivergenceError(
                f'Training{which} stopped in epoch {self.epoch + 1}. {error}\n{kept}'
            ) from None

    def _record(self, metrics: dict[str, Any]) -> None:
        self.epoch += 1
        self.history.append(metrics)
        self.folder.append_metrics(metrics)
        self._timeline.advance(metrics, self._monitor.directions)
        if self._monitor.offer(metrics):
            with self._timed('save'):
                self._checkpointer.note_best(self.epoch, position=self._timeline.get_state()['position'])
        if self._is_always_evaluated(self.epoch):
            self._check_for_plateau()
        for callback in (*self._callbacks, *self._displays):
            _notify(callback.on_epoch, self, dict(metrics))
        if self._callbacks:  # They may have changed the network.
            self._player.forget_predictor()

    def _progress(self) -> dict[str, Any]:
        return {
            'epoch': self.epoch,
            'seed': self._seed,
            **self._config.get_state(),
            **self._timeline.get_state(),
            **(self._fill_fn.record() if isinstance(self._fill_fn, DataIntake) else {}),
            'best': self._monitor.get_state(),
            'stopped_short_of': (self.n_epochs or self.epoch) if self.is_stopped else 0,
            'stopped_open_ended': self.is_stopped and self.n_epochs is None,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        if state.get('seed', self._seed) != self._seed:
            raise UsageError(
                f'{self.folder.path} holds a run with seed {state["seed"]}, not {self._seed}. Give each seed '
                'a folder of its own.'
            )
        if 'best' in state:
            self._monitor.set_state(state['best'])
        if isinstance(self._fill_fn, DataIntake):
            self._fill_fn.compare(state, self.folder.fresh_start_on_data)
        self._checkpointer.restore(state)
        self.epoch = state['epoch']
        if self.n_epochs is None:
            self.is_stopped = state.get('stopped_open_ended', False)
        else:
            self.is_stopped = self.n_epochs <= state.get('stopped_short_of', 0)
        if isinstance(self._fill_fn, DataIntake):
            with seeded_globals(derived_seed(self._seed, self.epoch, _NEW_DATA)):
                self._config.changes += take_in_new_data(self._fill_fn, self.trainer, self.folder, state)


def _notify(method: Callable[..., object], *arguments: object) -> None:
    with calls_unnoted():
        method(*arguments)
