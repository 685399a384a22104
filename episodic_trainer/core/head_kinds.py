"""What a head's output means, in NumPy alone: how to act on it, and how that is named in a file."""

import abc
import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from episodic_trainer.core.errors import UsageError


class HeadDescription:
    """The base of `HeadKind` and `HeadActivation`, which are saved as a name and options.

    A subclass keeps its constructor's arguments as attributes of the same names, and keeps nothing else.
    Defining it registers it. A name in a file is only looked up, and never imported.
    """

    _classes: ClassVar[dict[str, type['HeadDescription']]] = {}

    def __init_subclass__(cls) -> None:
        name = _saved_name(cls)
        if name not in map(_saved_name, cls.__bases__):  # gin makes such twins for its scopes.
            HeadDescription._classes[name] = cls

    def output_kind(self) -> 'HeadKind | None':
        """Returns what the head's output means, or `None` to leave that unsaid."""
        return None

    def get_config(self) -> dict[str, Any]:
        """Returns the class's name and the constructor's arguments, as a file holds them."""
        return {'kind': _saved_name(type(self)), 'options': dict(vars(self))}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Returns a new object from the `config` that `get_config` returned."""
        return cls.find_class(config['kind'])(**config['options'])

    @classmethod
    def find_class(cls, name: str) -> type[Self]:
        """Returns the subclass that a file calls `name`. Its module must have been imported."""
        known = {key: each for key, each in cls._classes.items() if issubclass(each, cls)}
        found = [name] if name in known else [key for key in known if _may_be_same(name, key)]
        if len(found) > 1:
            raise UsageError(f'The kind of head {name!r} could be any of {found}. Define only one of them.')
        if not found:
            raise UsageError(
                f'The kind of head {name!r} is not defined, and a file holds no code. Import the module that '
                'defines it before loading.'
            )
        return known[found[0]]


def _saved_name(cls: type) -> str:
    """The library's own kinds go by their bare names, and all others by qualified ones."""
    is_own = cls.__module__.startswith('episodic_trainer.')
    return cls.__name__ if is_own else f'{cls.__module__}.{cls.__qualname__}'


def _may_be_same(saved: str, defined: str) -> bool:
    """Matches a user's class that an older file names bare, or whose module is at times the script."""
    saved_module, _, saved_class = saved.rpartition('.')
    module, _, defined_class = defined.rpartition('.')
    is_unplaced = saved_module in ('', '__main__') or module == '__main__'
    return bool(module) and saved_class == defined_class and is_unplaced


class HeadKind(HeadDescription, abc.ABC):
    """What a head's output means. Signatures, predictors and exports carry it, and agents act by it.

    A subclass defines `mode`, and may define `sample` and `probabilities`. It keeps its constructor's
    arguments as attributes of the same names and keeps nothing else, which is how it is saved.

    Attributes:
        bounds: The lowest and the highest output; `None` if the output is unbounded.
        takes_noise: Whether the network samples by itself, from standard normal numbers in its input 'noise'.
    """

    bounds: tuple[float, float] | None = None
    takes_noise: ClassVar[bool] = False

    def output_kind(self) -> 'HeadKind':
        return self

    @abc.abstractmethod
    def mode(self, output: np.ndarray) -> np.ndarray:
        """Returns the most likely value, given one row of the head's `output`."""

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """Returns a random value. A kind that describes no distribution returns its `mode`.

        Args:
            output: One row of the head's output, without a batch axis.
            rng: The source of all the randomness.
            temperature: 1 samples from the distribution as it is, and lower values stay closer to the mode.
        """
        return self.mode(output)

    def probabilities(self, scores: Sequence[float], temperature: float) -> list[float]:
        """Returns the probability of choosing each discrete action, in the order of `scores`.

        Args:
            scores: The head's outputs for the legal actions.
            temperature: Lower values favour the best action more. At 0, the best actions share all the
                probability.
        """
        raise UsageError(f'A head of {type(self).__name__} does not choose among discrete actions.')


class ValueKind(HeadKind):
    """Plain numbers: a value, a continuous action, or action values.

    Given action values q, an agent samples an action from `softmax(q / temperature)`.

    Args:
        bounds: The lowest and the highest output, such as `(-1, 1)` after a tanh; `None` if it is unbounded.
    """

    def __init__(self, bounds: Sequence[float] | None = None) -> None:
        self.bounds = None if bounds is None else (float(bounds[0]), float(bounds[1]))

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output

    def probabilities(self, scores: Sequence[float], temperature: float) -> list[float]:
        if not temperature:
            return sharpen(scores, 0.0)
        top = max(scores)
        return sharpen([math.exp((score - top) / temperature) for score in scores], 1.0)


class LinearKind(ValueKind):
    """The numbers of a head without an activation."""


class ActionValueKind(ValueKind):
    """The output of an `ActionValues` head: the value of each choice for each element of an action.

    Its shape is `[*action shape, largest size]`. If an element has fewer choices, its last value fills the
    spare places. An action's value is the mean over its elements.

    Args:
        sizes: The number of choices: one number, or an array shaped like the action.
        low: The first choice of each element, shaped like `sizes`.
        high: The last choice of each element. The others are evenly spaced between `low` and `high`.
        is_ordered: Whether the choices are quantities, so that neighbouring ones are alike, or classes.
    """

    def __init__(self, sizes: Any, low: Any, high: Any, is_ordered: bool) -> None:
        self.sizes, self.low, self.high, self.is_ordered = sizes, low, high, is_ordered

    def action(self, indices: np.ndarray) -> np.ndarray:
        """Returns the action whose elements take the choices with these `indices`, counted from 0."""
        last = np.subtract(self.sizes, 1)
        return self.low + np.subtract(self.high, self.low) * np.minimum(indices, last) / np.maximum(last, 1)

    def value_of(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns the `[N]` values of N actions.

        Args:
            outputs: N rows of the head's output.
            actions: One action for each row. Each element is rounded to its nearest choice.
        """
        last, width = np.ravel(self.sizes) - 1, np.ravel(self.high) - np.ravel(self.low)
        places = (actions.reshape(len(actions), -1) - np.ravel(self.low)) * last / np.where(width, width, 1)
        indices = np.rint(places).clip(0, last).astype(int)[..., None]
        return np.take_along_axis(outputs.reshape(*indices.shape[:2], -1), indices, -1)[..., 0].mean(1)

    def best_value(self, outputs: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """Returns the `[N]` values of the best action in each of N rows.

        Args:
            outputs: N rows of the head's output.
            legal: Booleans shaped like `outputs`, true for the allowed choices; `None` allows all. An element
                with no legal choice counts all of its choices.
        """
        if legal is not None and not legal.all():
            outputs = np.where(np.logical_or(legal, ~legal.any(-1, keepdims=True)), outputs, -np.inf)
        # NumPy finds a maximum many times sooner along the first axis than along a short last one.
        return outputs.reshape(len(outputs), -1, outputs.shape[-1]).T.copy().max(0).mean(0)

    def mode(self, output: np.ndarray) -> np.ndarray:
        return self.action(output.argmax(-1))

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        is_choice = np.arange(output.shape[-1]) < np.expand_dims(self.sizes, -1)
        return self.mode(np.where(is_choice, output + temperature * rng.gumbel(size=output.shape), -np.inf))


class CategoricalKind(HeadKind):
    """Probabilities p over the last axis. An index is sampled in proportion to `p ** (1 / temperature)`."""

    bounds = (0.0, 1.0)

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output.argmax(-1)

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        rows = output.reshape(-1, output.shape[-1]).tolist()
        indices = [sample_index(self.probabilities(row, temperature), rng) for row in rows]
        return np.reshape(indices, output.shape[:-1])

    def probabilities(self, scores: Sequence[float], temperature: float) -> list[float]:
        if temperature and min(scores) < 0:
            raise UsageError(
                f'{scores} are not probabilities. Give the head a softmax activation, state '
                "kinds=ValueKind() in the network's signature if it holds action values or logits, or set "
                'temperature=0.'
            )
        return sharpen(scores, temperature)


class BernoulliKind(HeadKind):
    """For each element, the probability that it is 1."""

    bounds = (0.0, 1.0)

    def mode(self, output: np.ndarray) -> np.ndarray:
        return (output > 0.5).astype(int)

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        ones = np.clip(output, 0, 1, dtype=float)
        return CategoricalKind().sample(np.stack([1 - ones, ones], -1), rng, temperature)


class NormalKind(HeadKind):
    """`[2, *shape]`: the mean and the standard deviation. Sampling scales the latter by the temperature."""

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output[0]

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        mean, std = output
        if std.min() < 0:
            raise UsageError(
                f'{output.tolist()} are not a mean and a standard deviation. State what the head holds with '
                "kinds= in the network's signature, or set temperature=0."
            )
        return mean + temperature * std * rng.standard_normal(mean.shape)


class NormalMixtureKind(HeadKind):
    """`[K, 3, *shape]`: for each of K normal distributions, its probability, mean and standard deviation."""

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output[self._chances(output).argmax(), 1]

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        component = CategoricalKind().sample(self._chances(output), rng, temperature)
        return NormalKind().sample(output[component, 1:], rng, temperature)

    def _chances(self, output: np.ndarray) -> np.ndarray:
        return output.reshape(len(output), -1)[:, 0]


class CandidateKind(HeadKind):
    """`[K, *shape]`: K equally likely values. The first stands for the mode."""

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output[0]

    def sample(self, output: np.ndarray, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        return output[rng.integers(len(output))]


class SampledKind(HeadKind):
    """A sample that the network itself made from its input 'noise', as in flow matching."""

    takes_noise = True

    def mode(self, output: np.ndarray) -> np.ndarray:
        return output


class UnknownKind(HeadKind):
    """Stands for a saved description that cannot be rebuilt, so that its network still predicts."""

    def __init__(self, config: dict[str, Any], reason: str) -> None:
        self.config, self.reason = config, reason

    def get_config(self) -> dict[str, Any]:
        return self.config

    def mode(self, output: np.ndarray) -> np.ndarray:
        raise UsageError(self.reason)

    def probabilities(self, scores: Sequence[float], temperature: float) -> list[float]:
        raise UsageError(self.reason)


def description_to_json(description: HeadDescription | None) -> str:
    """Returns a description as text. If its options are not plain data, only its name is kept."""
    try:
        return json.dumps(description and description.get_config())
    except TypeError:
        return json.dumps({'kind': _saved_name(type(description)), 'options': None})


def description_from_json(text: str, base: type[HeadDescription]) -> Any:
    """Returns the instance of `base` that `description_to_json` wrote, or else an `UnknownKind`."""
    config = json.loads(text)
    try:
        return config and base.from_config(config)
    except UsageError as error:
        return UnknownKind(config, str(error))
    except TypeError:
        return UnknownKind(
            config,
            f'The kind of head {config["kind"]!r} cannot be rebuilt from the options {config["options"]}. '
            "Its attributes must be its constructor's arguments, and plain data.",
        )


def sharpen(weights: Sequence[float], temperature: float) -> list[float]:
    """Returns probabilities in proportion to `weights ** (1 / temperature)`; at 0 the largest share it."""
    top = max(weights)
    if temperature == 0 or top == 0:
        powers = [float(weight == top) for weight in weights]
    else:
        powers = [math.pow(weight / top, 1 / temperature) for weight in weights]
    total = sum(powers)
    return [power / total for power in powers]


def sample_index(probabilities: Sequence[float], rng: np.random.Generator) -> int:
    """Returns a random index, never one of probability 0. For a short list it far outruns `rng.choice`."""
    remaining, last = rng.random(), 0
    for index, probability in enumerate(probabilities):
        if probability > 0:
            remaining, last = remaining - probability, index
            if remaining < 0:
                break
    return last
