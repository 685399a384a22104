"""Makes public names configurable from gin, and keeps which of their parameters may change on resume."""

import collections
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import gin

from episodic_trainer.config.gin_internals import install_shortcut
from episodic_trainer.core import head_kinds
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature

T = TypeVar('T')

_IN_RUN, _IN_SWEEP = 'may change when a run resumes', 'may change when a sweep resumes'

MayChange: TypeAlias = Annotated[T, _IN_RUN, _IN_SWEEP]
"""Declares that a parameter may have another value when a run or a sweep resumes: `n: MayChange[int]`.

Such a parameter is no part of the id by which a sweep finds a setting's folder.
"""

MayChangeInRun: TypeAlias = Annotated[T, _IN_RUN]
"""Declares that a parameter may change when a run resumes, but not in a sweep, whose scores it affects."""

_keys_by_mark: dict[str, set[str]] = collections.defaultdict(set)


def configurable(target: T) -> T:
    """Registers a function or class as `episodic_trainer.<its name>`, keeping its type for checkers."""
    registered = gin.configurable(module='episodic_trainer')(target)
    function = registered.__init__ if inspect.isclass(target) else registered
    for name, annotation in inspect.get_annotations(function).items():
        for mark in getattr(annotation, '__metadata__', ()):
            _keys_by_mark[mark].add(f'{registered.__name__}.{name}')
    return cast(T, install_shortcut(target)) if inspect.isfunction(target) else registered


def register_factory(factory: Callable[..., Any], module: str, name: str) -> None:
    """Makes `@name()` in a config call `factory`, which stands for a class of another library's `module`."""
    gin.external_configurable(factory, name, module)


def is_configurable(value: Any) -> bool:
    """Says whether a config can refer to the value as `@<its name>`."""
    try:
        return gin.get_configurable(value.__name__) is value
    except (AttributeError, KeyError, ValueError):
        return False


def changeable_keys(*, in_sweep: bool = False) -> frozenset[str]:
    """Returns each 'Name.parameter' that is declared to be free to change on a resume."""
    return frozenset(_keys_by_mark[_IN_SWEEP if in_sweep else _IN_RUN])


# `core` knows nothing of configs.
configurable(head_kinds.BernoulliKind)
configurable(head_kinds.CandidateKind)
configurable(head_kinds.CategoricalKind)
configurable(head_kinds.NormalKind)
configurable(head_kinds.NormalMixtureKind)
configurable(head_kinds.ActionValueKind)
configurable(head_kinds.SampledKind)
configurable(head_kinds.ValueKind)
configurable(Horizons)
configurable(NetworkSignature)
configurable(RunningMoments)
configurable(TensorSignature)
