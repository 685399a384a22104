"""Warnings about files that can be read or written, though perhaps not as the user expects."""

import warnings

from episodic_trainer.formats.io.archives import as_packed


def warn(message: str) -> None:
    """Issues a `UserWarning`, which `summarize_dataset` lists among its findings."""
    warnings.warn(as_packed(message), stacklevel=2)


class Remarks:
    """Warns about each kind of thing only once, however many rows or episodes show it."""

    def __init__(self) -> None:
        self._made: set[str] = set()

    def make(self, opening: object, remark: str, kind: str | None = None) -> None:
        """Warns unless that was done for this `kind`, by default the remark. `opening` names the place."""
        if (kind or remark) not in self._made:
            self._made.add(kind or remark)
            warn(f'{opening} {remark}')
