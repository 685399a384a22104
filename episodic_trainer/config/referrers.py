"""Finding the bindings that refer to one of this package's configurables."""

from typing import NamedTuple

from episodic_trainer.config import gin_internals
from episodic_trainer.config.active import key_text


class Referrer(NamedTuple):
    """A binding such as `explore/PolicyAgent.epsilon = @decay/from_schedule()`.

    Attributes:
        label: The reference's own scope ('decay'), or without one the parameter or macro that is bound.
        scope: In which the reference is called: exactly if it `is_scoped`, and otherwise within it.
    """

    key: str
    label: str
    scope: tuple[str, ...]
    is_scoped: bool


def referrers(name: str) -> list[Referrer]:
    """Returns the bindings whose values hold `@name`, with any scope."""
    found = []
    for (scope, selector), parameters in gin_internals.bindings().items():
        for parameter, value in parameters.items():
            for reference in gin_internals.references_in(value):
                if reference.configurable.selector == f'episodic_trainer.{name}':
                    own, outer = tuple(reference.scopes), tuple(filter(None, scope.split('/')))
                    label = '/'.join(own) or (scope if selector == 'gin.macro' else parameter)
                    found.append(
                        Referrer(key_text((scope, selector, parameter)), label, own or outer, bool(own))
                    )
    return found


def callers(some: list[Referrer], scope: tuple[str, ...]) -> list[Referrer]:
    """Returns those that may have made a call in `scope`, the likeliest first."""
    exact = [each for each in some if each.is_scoped and each.scope == scope]
    around = [each for each in some if not each.is_scoped and each.scope == scope[: len(each.scope)]]
    return exact or sorted(around, key=lambda each: -len(each.scope))
