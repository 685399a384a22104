"""How a policy that looks back and acts ahead sees its observations, in training and in use alike."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Sequence

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.pictures import PICTURE_SIDE, as_planes, is_picture, shrink
from episodic_trainer.core.pytree import PyTree


@dataclasses.dataclass(frozen=True)
class Horizons:
    """Declares that a network sees several observations at once, and gives a chunk of actions.

    Its input 'observation' is what `inputs` returns, and each of its 'policy' heads begins with an axis of
    steps. A signature carries this, so agents, `load_policy` and exports follow it without further options.

    Attributes:
        history: How many observations the network sees, the present one included.
        n_played: How many actions of a chunk are played before the network is called again.
        picture_side: Larger pictures are shrunk to at most this many pixels a side.
        text_size: The length of the vector that stands for a text, such as a task.
        byte_pictures: The paths of pictures that come as floats, but hold whole numbers from 0 to 255.
    """

    history: int = 2
    n_played: int = 8
    picture_side: int = 128
    text_size: int = 256
    byte_pictures: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, least in {
            'history': 1,
            'n_played': 1,
            'picture_side': PICTURE_SIDE,
            'text_size': 1,
        }.items():
            object.__setattr__(self, name, check_count(f'Horizons.{name}', getattr(self, name), least))
        object.__setattr__(self, 'byte_pictures', tuple(self.byte_pictures))

    def inputs(self, observations: PyTree) -> PyTree:
        """Returns the input at each of T consecutive `observations`: an array, or a flat dict by path.

        The observations are a pytree of `[T, ...]`. Before the first step, the first one is repeated.

        | Leaf    | Becomes                                                     |
        |---------|-------------------------------------------------------------|
        | Picture | `[H, W, history * C]`, shrunk, with the present frame first |
        | Numbers | A vector: the present values, then the earlier ones         |
        | Text    | `[text_size]`: the present words and pairs of words, hashed |
        """
        leaves = pytree.named_leaves(observations)
        inputs = {path: self._input(path, np.asarray(rows)) for path, rows in leaves.items()}
        return inputs.get('', inputs)

    def _input(self, path: str, rows: np.ndarray) -> np.ndarray:
        if rows.dtype.kind not in 'biuf':
            texts = [' '.join(map(_text, np.ravel(row))) for row in rows]
            vectors = {text: _hashed_words(text, self.text_size) for text in set(texts)}
            return np.stack([vectors[text] for text in texts])
        if is_picture(rows.shape[1:]):
            planes = as_planes(_as_bytes(path, rows) if path in self.byte_pictures else rows)
            return np.concatenate(self._going_back(shrink(planes, self.picture_side)), -1)
        # Changes would be easier to read, but a policy then goes on as it was moving, whatever it sees.
        return np.concatenate(self._going_back(rows.reshape(len(rows), -1)), -1)

    def _going_back(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[np.maximum(np.arange(len(rows)) - back, 0)] for back in range(self.history)]


def _as_bytes(path: str, pictures: np.ndarray) -> np.ndarray:
    with np.errstate(invalid='ignore'):
        cast = pictures.astype(np.uint8, copy=False)
    if cast is not pictures and not np.array_equal(cast, pictures):
        raise UsageError(
            f'The picture {path or "observation"!r} holds numbers from {pictures.min():g} to '
            f'{pictures.max():g}, but the network learns from whole numbers from 0 to 255. Scale it to those.'
        )
    return cast


def _text(value: object) -> str:
    return value.decode(errors='replace') if isinstance(value, bytes) else str(value)


def _hashed_words(text: str, size: int) -> np.ndarray:
    """Needs no vocabulary, and tells 'red on blue' from 'blue on red'. Networks depend on every detail."""
    words = re.findall(r'\w+', text.casefold())
    vector = np.zeros(size, np.float32)
    for term in [*words, *map(' '.join, itertools.pairwise(words))]:
        vector[np.random.RandomState(zlib.crc32(term.encode())).randint(size, size=2)] += 1
    return vector
