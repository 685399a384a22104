"""Playing a run's episodes and evaluations, in its own process or on workers."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from episodic_trainer.collection.collector import Collector, InGroups
from episodic_trainer.collection.play import summarize
from episodic_trainer.config.gin_internals import Reads
from episodic_trainer.core.protocols import MakesPredictors, Metrics, require
from episodic_trainer.parallel.pool import WorkerPool
from episodic_trainer.runs.int8_play import Int8Play
from episodic_trainer.runs.metrics import Stopwatch
from episodic_trainer.runs.schedules.position import Moment, Position, Relay, at_last_stage, now


class Player:
    """Collects and evaluates with a snapshot of a network, or of a dict of them, and owns the workers.

    Args:
        runtime: That of the snapshots.
        int8: If given, it makes the predictors that collect. Evaluations measure the network as it is saved.
    """

    def __init__(
        self,
        network: object,
        collector: Collector | None,
        evaluate_fn: object,
        timed: Stopwatch,
        runtime: str | None = None,
        int8: Int8Play | None = None,
    ) -> None:
        self._network, self._timed, self._int8 = network, timed, int8
        self._options = {'runtime': runtime} if runtime else {}  # A user's network may take none.
        self._collector: Any = collector
        self._evaluate_fn: Any = evaluate_fn
        self._evaluator: Any = None if evaluate_fn is None else Collector(evaluate_fn, 'evaluate_fn')
        self.collects, self.evaluates = collector is not None, evaluate_fn is not None
        self._predictor: Any = None
        self._pool: WorkerPool | None = None
        self._ahead: tuple[concurrent.futures.Future[list[Any]], Moment] | None = None

    @contextlib.contextmanager
    def on_workers(self, n_workers: int, ray_address: str | None, timeout: float | None) -> Iterator[None]:
        """Inside it, workers do the playing."""
        if self.collects:
            self._collector.check_stateless()
        if isinstance(self._evaluate_fn, InGroups):
            self._evaluator.check_stateless()
        try:
            # The thread is left last, once the pool has ended the work that it waits for.
            with (
                concurrent.futures.ThreadPoolExecutor(1) as thread,
                WorkerPool(n_workers, ray_address, timeout) as pool,
            ):
                self._background, self._pool = thread, pool
                if self.collects:
                    self._collector.check_workers(pool.n_workers)
                yield
        finally:
            self._pool = self._ahead = None

    @property
    def reads(self) -> Reads:
        """The gin bindings that workers have read."""
        return self._pool.reads if self._pool else set()

    def forget_predictor(self) -> None:
        """Has the next play take a new snapshot, because the network may have changed."""
        self._predictor = None

    def current_predictor(self) -> Any:
        """Returns the snapshot, or a dict of them."""
        if self._predictor is None:
            with self._timed('predictor'):
                self._predictor = _snapshot(self._network, self._options)
        return self._predictor

    def collect(self, seed: int, next_seed: int | None = None) -> Iterable[Any]:
        """Returns an epoch's episodes. Given `next_seed`, it starts on those that the next call returns."""
        predictor, moment = self.current_predictor(), now()
        if self._int8 is not None:
            with self._timed('predictor'):
                predictor = self._int8.predictor(predictor)
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            episodes = self._collector.collect(predictor, seed, Relay(self._pool, moment))
        else:
            episodes = ahead[0].result()
            moment.readings |= ahead[1].readings
        if next_seed is not None:
            episodes = list(episodes)
            epoch, steps, stage = moment.position
            steps += sum(len(episode) for episode in episodes if isinstance(episode, Sized))
            later = Moment(Position(epoch + 1, steps, stage))
            following = self._collector.collect(predictor, next_seed, Relay(self._pool, later))
            self._ahead = self._background.submit(list, following), later
        return episodes

    def evaluate(self, seed: int, meets_goal: Callable[[Metrics], bool]) -> Metrics:
        """Returns an evaluation at the last stage, or the longer one that checks it if it `meets_goal`."""
        with at_last_stage():
            result = self.evaluate_stage(seed)
            if (
                isinstance(self._evaluate_fn, InGroups)
                and self._evaluate_fn.n_to_confirm
                and meets_goal(result)
            ):
                longer = InGroups(self._evaluate_fn.play, self._evaluate_fn.n_to_confirm, None)
                result = self._summary(Collector(longer, 'evaluate_fn'), seed)
        return result

    def evaluate_stage(self, seed: int) -> Metrics:
        """Returns an evaluation at the present stage of the curriculum."""
        if isinstance(self._evaluate_fn, InGroups):
            return self._summary(self._evaluator, seed)
        return self._evaluate_fn(self.current_predictor(), seed)

    def _summary(self, evaluator: Any, seed: int) -> Metrics:
        return summarize(evaluator.collect(self.current_predictor(), seed, Relay(self._pool, now())))


def _snapshot(network: object, options: dict[str, Any]) -> Any:
    if isinstance(network, Mapping):
        return {name: _snapshot(each, options) for name, each in network.items()}
    return require(network, MakesPredictors, 'Collecting or evaluating').predictor(**options)
