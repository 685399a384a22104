"""Tables for a terminal."""

from collections.abc import Iterable, Sequence

from episodic_trainer.support.text import printable


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns aligned lines: the first column to the left, and the others to the right."""
    lines = [[*map(printable, line)] for line in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return '\n'.join(
        '   '.join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines
    )
