"""A config that belongs to one run, and that gin holds only while that run is at work."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from episodic_trainer.config import gin_internals
from episodic_trainer.config.ownership import ledger, own_bindings
from episodic_trainer.config.scopes import current_scope, in_scope


class OwnConfig:
    """Begins as a copy of gin's config. From then on, neither sees what is bound in the other.

    Only the program's configurables that it has no bindings for take those of the program.
    """

    __slots__ = ('_contents', '_ledger')  # So that `note_given` does not look inside.
    present: ClassVar['OwnConfig | None'] = None

    def __init__(self) -> None:
        self._contents, self._ledger = gin_internals.Contents.now(), copy.deepcopy(vars(ledger()))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside it, gin has this config."""
        if (outer := OwnConfig.present) is self:
            yield
            return
        contents, outer_ledger, own = gin_internals.Contents.now(), dict(vars(ledger())), own_bindings()
        self._contents.install({key: table for key, table in contents.bindings.items() if key not in own})
        vars(ledger()).update(self._ledger)
        OwnConfig.present = self
        try:
            with gin_internals.unlocked():
                yield
        finally:
            self._contents, self._ledger = gin_internals.Contents.now(), dict(vars(ledger()))
            contents.install({})
            vars(ledger()).update(outer_ledger)
            OwnConfig.present = outer


def present_config() -> Callable[[], Any]:
    """Returns a function whose context has the `OwnConfig` of now, if there is one."""
    return OwnConfig.present.held if OwnConfig.present else contextlib.nullcontext


def present_surroundings() -> Callable[[], Any]:
    """Is `present_config` with the gin scope of now too."""
    return (
        functools.partial(_within, present_config(), scope)
        if (scope := current_scope())
        else present_config()
    )


@contextlib.contextmanager
def _within(config: Callable[[], Any], scope: list[str]) -> Iterator[None]:
    with config(), in_scope(scope):
        yield
