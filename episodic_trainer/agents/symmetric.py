"""Averaging a network's answers over the symmetries of its input."""

import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import head_kinds, pytree
from episodic_trainer.core.errors import UsageError, wrong_value
from episodic_trainer.core.protocols import AGENT, Agent, Decision, Predicts, Request, Situation, require
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature, flatten_numbers
from episodic_trainer.functions.symmetries import ArrayMap, Symmetry, leaf_maps, listed_symmetries, move_rows

_AVERAGED = head_kinds.ValueKind, head_kinds.CategoricalKind, head_kinds.BernoulliKind


@configurable
class SymmetricPredictor:
    """A predictor that averages another over symmetries.

    It predicts on each input and on its images, maps the outputs back, and returns their mean.

    Args:
        predictor: The predictor or network to average.
        symmetries: The symmetries used in training, without the identity. A head that they leave out must be
            invariant under them. The map of any other head may only reorder and negate its elements.
    """

    def __init__(self, predictor: Predicts, symmetries: Sequence[Symmetry]) -> None:
        self._predictor = require(predictor, Predicts, 'SymmetricPredictor')
        self.signature = predictor.signature
        self._images = _Images(self.signature, listed_symmetries(symmetries))

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        return self._images.average(self._predictor.predict(*self._images.of(inputs, masks)))


@configurable
class SymmetricAgent:
    """Wraps an agent, so that its network's outputs are averaged as by `SymmetricPredictor`.

    Args:
        agent: The agent that acts. Its requests to other networks than its own are left alone.
        symmetries: The symmetries used in training, without the identity.
    """

    def __init__(self, agent: Agent, symmetries: Sequence[Symmetry]) -> None:
        if isinstance(agent, type) or not hasattr(agent, 'act'):
            raise wrong_value('SymmetricAgent.agent', 'an agent, such as @BestFirstAgent()', agent)
        self._agent: Any = agent
        self._symmetries = listed_symmetries(symmetries)

    def __getattr__(self, name: str) -> Any:
        """It has the state of its agent, and is a search if that is one."""
        if name not in ('get_state', 'set_state', 'for_play'):
            raise AttributeError(name)
        method = getattr(self._agent, name)
        return functools.partial(self._for_play, method) if name == 'for_play' else method

    def _for_play(self, method: Any, *arguments: Any, **options: Any) -> 'SymmetricAgent':
        return SymmetricAgent(method(*arguments, **options), self._symmetries)

    def act(self, situation: Situation) -> Generator[Request, PyTree, Decision]:
        thinking, answer = self._agent.act(situation), None
        if type(thinking) is not GeneratorType:
            return thinking
        while True:
            try:
                request = thinking.send(answer)
            except StopIteration as stop:
                return stop.value
            if situation.signature and isinstance(request, Request) and request.network in (None, AGENT):
                answer = yield from self._ask(situation, situation.signature, request)
            else:
                answer = yield request

    def _ask(
        self, situation: Situation, signature: NetworkSignature, request: Request
    ) -> Generator[Request, PyTree, PyTree]:
        if (key := f'images of {id(self)}') not in situation.memory:
            situation.memory[key] = _Images(signature, self._symmetries)
        images, structure = situation.memory[key], signature.input_structure
        inputs, masks = flatten_numbers(structure, request.input, 'The input'), request.masks
        if not request.batched:
            inputs = [np.asarray(leaf)[None] for leaf in inputs]
            masks = pytree.tree_map(lambda mask: np.asarray(mask)[None], masks)
        inputs, masks = images.of(structure.unflatten(inputs), masks)
        outputs = images.average((yield request._replace(input=inputs, masks=masks, batched=True)))
        return outputs if request.batched else pytree.take(outputs, 0)


@dataclasses.dataclass
class _HeadMoves:
    """Element i of a head's image s is `signs[s, i]` times its element `sources[s, i]`."""

    sources: np.ndarray
    signs: np.ndarray

    @classmethod
    def of(cls, head: HeadSignature, maps: list[ArrayMap | None]) -> '_HeadMoves':
        if not (head.kind is None or isinstance(head.kind, _AVERAGED)):
            raise UsageError(
                f'{head} is a {type(head.kind).__name__}, and only values and probabilities can be averaged '
                'over symmetries.'
            )
        numbers = np.arange(1.0, 1 + math.prod(head.output.shape)).reshape(1, *head.output.shape)
        images = [numbers if each is None else move_rows(each, numbers, 1, str(head)) for each in maps]
        moved = np.reshape(images, (len(maps), -1))
        if (np.sort(abs(moved)) != numbers.ravel()).any():
            raise UsageError(f'To be averaged over, a symmetry may only reorder and negate {head}.')
        return cls(abs(moved).astype(int) - 1, np.sign(moved).astype(np.float32))

    @functools.cached_property
    def _back(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        places = self.sources.argsort()
        return np.arange(len(places))[:, None], places, np.take_along_axis(self.signs, places, 1)

    def masks(self, mask: np.ndarray) -> np.ndarray:
        if math.prod(mask.shape[1:]) != self.sources.shape[1]:
            return np.concatenate([mask] * len(self.sources))
        return mask.reshape(len(mask), -1)[:, self.sources].swapaxes(0, 1).reshape(-1, *mask.shape[1:])

    def average(self, rows: np.ndarray) -> np.ndarray:
        images, places, signs = self._back
        flat = rows.reshape(len(places), -1, places.shape[1])
        return (flat[images, :, places] * signs[..., None]).mean(0).T.reshape(-1, *rows.shape[1:])


class _Images:
    """Makes a batch with every image of some rows, and the rows' outputs from that batch's."""

    def __init__(self, signature: NetworkSignature, symmetries: list[Symmetry]) -> None:
        if signature.is_recurrent:
            raise UsageError('A recurrent state cannot be averaged over symmetries. Use another network.')
        self._inputs, self._outputs = signature.input_structure, signature.output_structure
        self._maps = [{}, *(dict(leaf_maps(self._inputs, x.input, 'Symmetry.input')) for x in symmetries)]
        maps = [{}, *(dict(leaf_maps(self._outputs, x.heads, 'Symmetry.heads')) for x in symmetries)]
        self._heads = [
            _HeadMoves.of(head, [each.get(index) for each in maps])
            for index, head in enumerate(signature.heads)
        ]

    def of(self, inputs: PyTree, masks: PyTree) -> tuple[PyTree, PyTree]:
        images = [
            np.concatenate([move_rows(x[i], leaf, 1, 'the input') if i in x else leaf for x in self._maps])
            for i, leaf in enumerate(map(np.asarray, self._inputs.flatten(inputs, 'inputs')))
        ]
        if masks is not None:
            pairs = zip(self._heads, self._outputs.broadcast(masks, 'masks', default=None), strict=True)
            masks = self._outputs.unflatten(None if x is None else h.masks(np.asarray(x)) for h, x in pairs)
        return self._inputs.unflatten(images), masks

    def average(self, outputs: PyTree) -> PyTree:
        pairs = zip(self._heads, self._outputs.flatten(outputs, 'outputs'), strict=True)
        return self._outputs.unflatten(head.average(np.asarray(rows)) for head, rows in pairs)
