"""Keeps account of the columns that are read, for a `Dataset` to tell."""

from collections.abc import Iterable

from episodic_trainer.formats.rows.columns import ROLES, Layout, is_row_number, used_names


class ColumnUsage:
    """The two mappings that a `Dataset` shares, and that are changed in place as more becomes known.

    Attributes:
        used: The names for each role.
        left_out: The reason for each other name.
    """

    def __init__(self) -> None:
        self.used: dict[str, list[str]] = {}
        self.left_out: dict[str, str] = {}

    def update(self, layout: Layout, names: Iterable[str], reasons: dict[str, str]) -> None:
        """Records that of all the `names`, those in `layout` are read. `reasons` explains some others."""
        self.used.clear()
        self.used |= {role: [*map(_label, found)] for role in ROLES if (found := used_names(layout, role))}
        taken = set(used_names(layout))
        self.left_out.clear()
        for name in names:
            if name not in taken:
                usual = 'a row number' if is_row_number(name) else 'not chosen in the option columns'
                self.left_out[_label(name)] = reasons.get(name, usual)


def _label(name: str) -> str:
    return name.strip() or '(unnamed)'
