"""The rows that a trainer has made of episodes in files, which a run's checkpoints leave out."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from episodic_trainer.config.ownership import used_names
from episodic_trainer.core.errors import DataError, counted
from episodic_trainer.core.hooks import state_holders, walk
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.origins import Refill
from episodic_trainer.support.seeds import seeded_globals
from episodic_trainer.trainers.ingest import Ingest

LEAN_VERSION = 3
"""That of a trainer's state that lacks rows. With them it is one of the version before."""
_LEAST_TRIED_BYTES = 1 << 20  # For fewer rows, the user's functions are not called a second time.


@dataclasses.dataclass
class FileRows:
    """One way from episodes to buffers.

    Attributes:
        ingest: Makes the rows.
        buffers: Where they go, by the names of the trainer's parts. Their rows have the same layout.
        own_scope: Enters the gin scope in which the trainer calls its functions.
    """

    ingest: Ingest
    buffers: dict[str, HierarchicalReplayBuffer]
    own_scope: Callable[[], Any]

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Inside it, the buffers keep a digest of each episode's rows, for `prove`.

        They keep none if a function has state, since its rows depend on the episodes before.
        """
        self.ingest.is_noting = bool(self.buffers) and not state_holders(*self.ingest.functions)
        try:
            yield
        finally:
            self.ingest.is_noting = False

    def prove(self, episodes: Iterable[Any], *, were_added_as_read: bool) -> None:
        """Leaves the noted rows out of lean states from now on, if `episodes` give the same rows again.

        This package's functions are tried on one episode. The user's may depend on anything, so on all,
        as are any whose episodes may have been rewritten on their way here.
        """
        buffers = [buffer for buffer in self.buffers.values() if buffer.origins.unproven]
        lots = [lot for buffer in buffers for lot in buffer.origins.unproven]
        n_bytes = sum((end - first) * buffers[0].row_bytes for first, end, _ in lots)
        is_ours = not used_names() and all(map(_is_ours, walk(*self.ingest.functions)))
        is_proven = False
        if lots and (is_ours or n_bytes >= _LEAST_TRIED_BYTES):
            n_tried = 1 if is_ours and were_added_as_read else len(lots)
            unseen = collections.Counter(digest for _, _, digest in lots)
            with contextlib.suppress(Exception), self._as_at_every_start():
                for stacks in itertools.islice(self._made(episodes), n_tried):
                    if not unseen[digest := buffers[0].origins.digest(stacks)]:
                        break
                    unseen[digest] -= 1
                is_proven = unseen.total() == len(lots) - n_tried
        for buffer in buffers:
            buffer.origins.lots += buffer.origins.unproven * is_proven
            buffer.origins.unproven = []

    def lean_states(self) -> dict[str, Any]:
        """Returns the states of the buffers that have rows to leave out."""
        return {name: state for name, buffer in self.buffers.items() if (state := buffer.lean_state())}

    def refilled(self, state: dict[str, Any], episodes: Iterable[Any]) -> dict[str, Any]:
        """Returns a saved trainer's state with all its rows, for which it reads `episodes` if need be."""
        parts = state['parts'] if state.get('version') == LEAN_VERSION else {}
        refills: dict[str, Refill] = {
            name: buffer.refill(parts[name])
            for name, buffer in self.buffers.items()
            if 'lots' in parts.get(name, ())
        }
        if not refills:
            return state
        first = next(iter(refills.values()))
        with self._as_at_every_start():
            for stacks in self._made(episodes):
                digest = first.origins.digest(stacks)
                for refill in refills.values():
                    refill.put(stacks, digest)
                if not any(refill.missing for refill in refills.values()):
                    whole = {name: refill.state for name, refill in refills.items()}
                    return state | {'version': LEAN_VERSION - 1, 'parts': parts | whole}
        n_missing = sum(len(lots) for refill in refills.values() for lots in refill.missing.values())
        raise DataError(
            f'The checkpoint leaves out rows that came from files, and for {counted(n_missing, "episode")} '
            'they now come out differently. Undo what has changed in the data or in the functions that make '
            'rows of it: prepare, input, target, mask, weight, extras and transform.'
        )

    @contextlib.contextmanager
    def _as_at_every_start(self) -> Iterator[None]:
        with self.own_scope(), seeded_globals(0):
            yield

    def _made(self, episodes: Iterable[Any]) -> Iterator[list[Any]]:
        for episode in episodes:
            if stacks := self.ingest.stacks(episode):
                yield stacks


def _is_ours(hook: Any) -> bool:
    if isinstance(hook, functools.partial):  # `walk` goes on to its function.
        return all(
            isinstance(each, int | float | str | None) for each in (*hook.args, *hook.keywords.values())
        )
    return str(getattr(hook, '__module__', '')).startswith('episodic_trainer.')
