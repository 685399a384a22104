"""Playing a run's episodes and evaluations, in its own process or on workers."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from episodic_trainer.collection.collector import Collector, InGroups
from episodic_trainer.collection.play import summarize
from episodic_trainer.config.gin_internals import Reads
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import MakesPredictors, Metrics, require
from episodic_trainer.parallel.pool import WorkerPool
from episodic_trainer.runs.metrics import Stopwatch


class Player:
    """Collects and evaluates with a snapshot of the network, and owns the workers.

    Args:
        network: A network, or a dict of them, which gives a dict of predictors.
        collector: Of the episodes to train on, if there are any.
        evaluate_fn: As `Run`'s.
    """

    def __init__(
        self,
        network: MakesPredictors | Mapping[str, MakesPredictors],
        collector: Collector | None,
        evaluate_fn: Callable[[Any, int], Metrics] | InGroups | None,
        timed: Stopwatch,
    ) -> None:
        if not (evaluate_fn is None or callable(evaluate_fn) or isinstance(evaluate_fn, InGroups)):
            raise UsageError(
                f'evaluate_fn must be a function of (predictor, seed), but it is {evaluate_fn!r:.80}.'
            )
        self.collects, self.evaluates = collector is not None, evaluate_fn is not None
        self._collector: Any = collector
        self._evaluator: Any = evaluate_fn
        self._confirmer: Collector | None = None
        if isinstance(evaluate_fn, InGroups):
            self._evaluator = Collector(evaluate_fn, 'evaluate_fn')
            if (n_episodes := evaluate_fn.n_to_confirm) is not None:
                self._confirmer = Collector(InGroups(evaluate_fn.play, n_episodes, None), 'evaluate_fn')
        self._network, self._timed = network, timed
        self._predictor: Any = None
        self._pool: WorkerPool | None = None
        self._ahead: concurrent.futures.Future[list[Any]] | None = None

    @contextlib.contextmanager
    def on_workers(self, n_workers: int, ray_address: str | None) -> Iterator[None]:
        """Inside it, workers do the playing."""
        for each in (self._collector, self._evaluator):
            if isinstance(each, Collector):
                each.check_stateless()
        try:
            # The thread is left last, once the pool has ended the work that it waits for.
            with (
                concurrent.futures.ThreadPoolExecutor(1) as thread,
                WorkerPool(n_workers, ray_address) as pool,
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

    def _current_predictor(self) -> Any:
        if self._predictor is None:
            with self._timed('predictor'):
                self._predictor = _snapshot(self._network)
        return self._predictor

    def collect(self, seed: int, next_seed: int | None = None) -> Iterable[Any]:
        """Returns an epoch's episodes. Given `next_seed`, it starts on those that the next call returns."""
        predictor = self._current_predictor()
        ahead, self._ahead = self._ahead, None
        episodes = self._collector.collect(predictor, seed, self._pool) if ahead is None else ahead.result()
        if next_seed is not None:
            episodes = list(episodes)
            following = self._collector.collect(predictor, next_seed, self._pool)
            self._ahead = self._background.submit(list, following)
        return episodes

    def evaluate(self, seed: int, meets_goal: Callable[[Metrics], bool]) -> Metrics:
        """Returns an evaluation, or the longer one that checks it if it `meets_goal`."""
        predictor = self._current_predictor()
        if not isinstance(self._evaluator, Collector):
            return self._evaluator(predictor, seed)
        result = summarize(self._evaluator.collect(predictor, seed, self._pool))
        if self._confirmer is not None and meets_goal(result):
            result = summarize(self._confirmer.collect(predictor, seed, self._pool))
        return result


def _snapshot(network: object) -> Any:
    if isinstance(network, Mapping):
        return {name: _snapshot(each) for name, each in network.items()}
    return require(network, MakesPredictors, 'Collecting or evaluating').predictor()
