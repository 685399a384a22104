"""Answering many agents' requests with one call of each network."""

import dataclasses
import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from episodic_trainer.agents.search.estimates import Estimates
from episodic_trainer.agents.search.tree import SearchOrder, TreeSearch
from episodic_trainer.agents.simulators.steppers import Oracle
from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.core.protocols import AGENT, Predicts, Request, Situation
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, flatten_numbers
from episodic_trainer.envs.array_steps import Steps
from episodic_trainer.support.imports import LazyModule

Result = TypeVar('Result')

_INPUT = "The agent's input to the network"
_position_cache: Any = LazyModule('episodic_trainer.inference.position_cache')


def on_behalf(thinking: Generator[Any, Any, Result], side: str) -> Generator[Any, Any, Result]:
    """Passes on an agent's requests, to the network named `side`. Its others are named 'side/model'."""
    answer = None
    while True:
        try:
            request = thinking.send(answer)
        except StopIteration as stop:
            return stop.value
        if hasattr(request, 'network'):  # Anything else is for the `Answerer` to refuse.
            is_own = request.network in (None, AGENT)
            request = request._replace(network=side if is_own else f'{side}/{request.network}')
        answer = yield request


class Answerer:
    """Routes requests to a predictor, or to a dict of them.

    Attributes:
        signature: That of the network which answers requests that name none, if there is one.
        signatures: Those of the named networks.
    """

    def __init__(self, predictor: Predicts | dict[str, Predicts] | None) -> None:
        named: dict[Any, Predicts] = predictor if isinstance(predictor, dict) else {}
        default = named.get(AGENT) if isinstance(predictor, dict) else predictor
        if len(named) == 1 and default is None:
            (default,) = named.values()
        everyone = named | ({} if default is None else {None: default})
        for each in everyone.values():
            if not (hasattr(each, 'predict') and hasattr(each, 'signature')):
                raise UsageError(f'predictor must have predict and signature, but it is {each!r:.80}.')
        if named and default is None:
            raise UsageError(
                f"Of the predictors {list(named)}, none is named '{AGENT}', so it is unclear which one the "
                'agent acts on. Give that one this name.'
            )
        self._batchers: dict[Any, _Batcher] = {name: _Batcher(each) for name, each in everyone.items()}
        self.signature = None if default is None else default.signature
        self.signatures = {name: each.signature for name, each in named.items()}

    def situation(
        self,
        env: Any,
        observation: PyTree,
        info: dict[str, Any],
        rng: np.random.Generator,
        memory: dict[str, Any],
    ) -> Situation:
        """Returns the situation of an agent that has these networks."""
        return Situation(env, observation, info, rng, self.signature, memory, self.signatures)

    def answer(self, requests: Sequence[Request | SearchOrder]) -> Iterable[Any]:
        """Returns the outputs for each request, and the decision for each order."""
        groups: dict[tuple[str | None, Any], list[Any]] = {}
        keys = [*map(_group_of, requests)]
        if keys.count(keys[0]) == len(keys):
            return self._answer_alike(requests)
        for key, request in zip(keys, requests, strict=True):
            groups.setdefault(key, []).append(request)
        answers = {key: iter(self._answer_alike(group)) for key, group in groups.items()}
        return [next(answers[key]) for key in keys]

    def _answer_alike(self, requests: Sequence[Any]) -> Iterable[Any]:
        first = requests[0]
        if type(first) is not SearchOrder:
            return self._batcher(first.network, first.entry_point).answer(requests)
        situations = [order.situation for order in requests]
        oracle = self.oracle(first.agent, first.network)
        decisions, _ = self.finish(first.agent.search_together(situations, oracle))
        return decisions

    def finish(self, thinking: Generator[Any, Any, Result]) -> Result:
        """Answers all that a generator asks, and returns its result."""
        return self.finish_all([thinking])[0]

    def finish_all(self, thoughts: Sequence[Generator[Any, Any, Result]]) -> list[Result]:
        """Does so for many, which share calls of the networks."""
        results: list[Any] = [None] * len(thoughts)
        answers: Iterable[tuple[int, Any]] = enumerate([None] * len(thoughts))
        while True:
            requests = {}
            for index, answer in answers:
                try:
                    requests[index] = thoughts[index].send(answer)
                except StopIteration as stop:
                    results[index] = stop.value
            if not requests:
                return results
            answers = zip(requests, self.answer([*requests.values()]), strict=True)

    def oracle(self, agent: TreeSearch, side: str | None = None) -> Oracle:
        """Returns a way for a search to ask the networks directly. `side` is as in `on_behalf`."""
        return _DirectOracle(self, side, agent.cache_size)

    def forget(self) -> None:
        """Drops the remembered outputs of the networks that may since have changed."""
        for batcher in self._batchers.values():
            batcher.caches.clear()

    def _batcher(self, name: str | None, entry_point: str | None = None) -> '_Batcher':
        if name in self._batchers:
            return self._batchers[name] if entry_point is None else self._batchers[name].entered(entry_point)
        if not self._batchers:
            raise UsageError('The agent asked the network, but no predictor was given to answer it.')
        given = f'the predictors are {list(self.signatures)}' if self.signatures else 'it has no name'
        raise UsageError(
            f"The agent asked the network '{name}', but {given}. Give a dict of predictors with that key."
            + suggestion(str(name), self.signatures)
        )


def _group_of(request: Any) -> tuple[str | None, Any]:
    if isinstance(request, Request):
        return request.network, request.entry_point
    if type(request) is SearchOrder:
        return request.network, id(request.agent)
    raise UsageError(f'An agent may yield only Request(input, masks), but it yielded {request!r:.80}.')


@dataclasses.dataclass
class _DirectOracle:
    answerer: Answerer
    side: str | None
    cache_size: int

    def evaluate(
        self, estimates: Estimates, steps: Steps, rows: np.ndarray
    ) -> Generator[Request, PyTree, tuple[Sequence[np.ndarray], np.ndarray]]:
        yield from ()
        cache_size = self.cache_size if estimates.entry_point is None else 0  # Latents seldom repeat.
        batcher = self.answerer._batcher(self.side, estimates.entry_point)
        return batcher.evaluate(estimates, steps, rows, cache_size)

    def ask(self, inputs: PyTree, entry_point: str) -> Generator[Request, PyTree, PyTree]:
        yield from ()
        return self.answerer._batcher(self.side, entry_point)._predictor.predict(inputs, None)

    def follow(
        self, thoughts: list[Generator[Request, PyTree, Any]]
    ) -> Generator[Request, PyTree, list[Any]]:
        yield from ()
        side = self.side
        return self.answerer.finish_all(thoughts if side is None else [on_behalf(x, side) for x in thoughts])


class _Batcher:
    """Joins requests into one batch for a predictor, and splits its outputs.

    Attributes:
        caches: Its outputs for searches. A `Predictor` never changes, so its own outlive this.
    """

    def __init__(self, predictor: Predicts) -> None:
        self._predictor, signature = predictor, predictor.signature
        self._inputs, self._outputs = signature.input_structure, signature.output_structure
        self._heads = signature.heads
        is_flat = isinstance(signature.output, dict) and all(len(keys) == 1 for keys in self._outputs.keys)
        self._names = dict.fromkeys(keys[0] for keys in self._outputs.keys).keys() if is_flat else None
        self._is_one_array = self._inputs.paths == ['']
        self.caches: dict[Any, Any] = {}
        self._entered: dict[str, _Batcher] = {}

    def entered(self, name: str) -> '_Batcher':
        """Returns the batcher for one of the predictor's entry points."""
        if name not in self._entered:
            entries = getattr(self._predictor, 'entry_points', {})
            if name not in entries:
                raise UsageError(
                    f'The agent asked the entry point {name!r}, but the network has {list(entries)}.'
                    f'{suggestion(str(name), entries)}'
                )
            self._entered[name] = _Batcher(entries[name])
        return self._entered[name]

    def _flatten(self, inputs: list[PyTree]) -> list[list[Any]]:
        try:
            return [self._inputs.flatten(each, _INPUT) for each in inputs]
        except UsageError:
            return [flatten_numbers(self._inputs, each, _INPUT) for each in inputs]

    def _stack(self, inputs: list[PyTree]) -> list[np.ndarray]:
        is_plain = self._is_one_array and type(inputs[0]) is np.ndarray
        columns = [inputs] if is_plain else zip(*self._flatten(inputs), strict=True)
        return [_join(column, None, _INPUT) for column in columns]

    def evaluate(
        self, estimates: Estimates, steps: Steps, rows: np.ndarray, cache_size: int
    ) -> tuple[Sequence[np.ndarray], np.ndarray]:
        """Does `Oracle.evaluate`, through a cache."""
        legal = steps.legal if estimates.need_legal else None
        if type(steps.observations) is list:
            arrays = self._stack([*map(steps.observations.__getitem__, rows.tolist())])
            legal, rows = None if legal is None else legal[rows], np.arange(len(rows))
            if any(leaf.dtype.hasobject for leaf in arrays):  # They have no bytes to be known by.
                cache_size = 0
        elif self._is_one_array and type(steps.observations) is np.ndarray:
            arrays = [steps.observations]
        else:
            arrays = [*map(np.asarray, self._flatten([steps.observations])[0])]

        def predict(new: list[np.ndarray]) -> Sequence[np.ndarray]:
            allowed = None if legal is None else new.pop()
            outputs = self._predictor.predict(self._inputs.unflatten(new), estimates.masks(allowed))
            return estimates.read(outputs, allowed, len(new[0]))

        key = estimates.widths, cache_size
        if key not in self.caches:
            self.caches[key] = _position_cache.cache_for(self._predictor, *key)
        return self.caches[key].look_up(arrays if legal is None else [*arrays, legal], rows, predict)

    def answer(self, requests: Sequence[Request]) -> Iterable[PyTree]:
        rows, what = self._flatten([request.input for request in requests]), _INPUT
        sizes = None  # Otherwise the rows of each request, or None for one without a batch axis.
        if any(request.batched for request in requests):
            sizes = [
                _size(row[0]) if each.batched else None for each, row in zip(requests, rows, strict=True)
            ]
        batch = self._inputs.unflatten([_join(column, sizes, what) for column in zip(*rows, strict=True)])
        masks = None
        if any(request.masks is not None for request in requests):
            masks = self._join_masks([request.masks for request in requests], sizes)
        outputs = self._outputs.flatten(self._predictor.predict(batch, masks), "The network's outputs")
        if sizes is not None:
            starts = itertools.accumulate((1 if size is None else size for size in sizes), initial=0)
            places = [at if n is None else slice(at, at + n) for at, n in zip(starts, sizes, strict=False)]
            outputs = [[output[place] for place in places] for output in outputs]
        return map(self._outputs.unflatten, zip(*outputs, strict=True))

    def _join_masks(self, given: list[PyTree], sizes: list[int | None] | None) -> PyTree:
        names, what = self._names, "The agent's masks"
        rows = [
            [*map(masks.get, names)]  # A tenth of the cost of the general way.
            if names and type(masks) is dict and masks.keys() <= names
            else self._outputs.broadcast(masks, what, default=None)
            for masks in given
        ]
        joined = [
            _join_mask(head, column, sizes, what)
            for head, column in zip(self._heads, zip(*rows, strict=True), strict=True)
        ]
        if names:  # The form for which a predictor has its fast path.
            return {name: mask for name, mask in zip(names, joined, strict=True) if mask is not None}
        return self._outputs.unflatten(joined)


def _join_mask(
    head: HeadSignature, masks: Sequence[Any], sizes: list[int | None] | None, what: str
) -> np.ndarray | None:
    missing = [mask is None for mask in masks]
    if all(missing):
        return None
    if any(missing):
        masks = [
            head.neutral_mask(() if size is None else (size,)) if mask is None else mask
            for mask, size in zip(masks, sizes or [None] * len(masks), strict=True)
        ]
    return _join(masks, sizes, what)


def _size(leaf: Any) -> int:
    try:
        return len(leaf)
    except TypeError:
        raise UsageError(f'A Request with batched=True needs a batch axis, but holds {leaf!r:.80}.') from None


def _join(leaves: Sequence[Any], sizes: list[int | None] | None, what: str) -> np.ndarray:
    if sizes is not None:
        leaves = [[leaf] if size is None else leaf for leaf, size in zip(leaves, sizes, strict=True)]
        for leaf, size in zip(leaves, sizes, strict=True):
            if size is not None and _size(leaf) != size:
                raise UsageError(f'{what} must have {size} rows like the first input, but has {len(leaf)}.')
    try:
        return np.array(leaves) if sizes is None else np.concatenate(leaves)
    except ValueError as error:
        raise UsageError(
            f'{what} must have one shape in all requests, apart from the batch axis of those with '
            f'batched=True ({error}).'
        ) from error
