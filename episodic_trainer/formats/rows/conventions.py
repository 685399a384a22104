"""Speaks up where a file of flat steps leaves open which convention it follows."""

from collections.abc import Iterable, Iterator

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import Columns, Layout, Path, given_roles, normalise, used_names
from episodic_trainer.formats.rows.cutter import Alignment


def report_no_borders(what: object, *, is_alone: bool) -> None:
    """Refuses a lone file in which nothing shows where episodes end. Of several, each is an episode."""
    problem = 'nothing shows where episodes end: there is no episode, terminated, done or truncated column'
    if is_alone:
        raise DataError(
            f"{what}: {problem}. Name one, as in columns={{'episode': 'run'}}; or, if the file is one "
            "episode, set columns={'episode': None}."
        )
    warn(f'{what}: {problem}. Each file is read as one truncated episode.')


def watch_flags(
    blocks: Iterable[Rows], layout: Layout, columns: Columns | None, alignment: Alignment, what: object
) -> Iterator[Rows]:
    """Passes `blocks` on, warning about flags whose names mean different things in different tools."""
    has_next = bool(used_names(layout, 'next_observation'))
    unstated = {'end', 'terminated'}.difference(given_roles(columns))
    guessed = {role: normalise(name) for role in unstated for name in used_names(layout, role)}
    doubts_last = guessed.get('end') == 'is_last' and not (alignment.always_closes or has_next)
    doubts_done = guessed.get('terminated') in ('done', 'dones', 'is_done')
    done_at_limit = limit_alone = False
    for block in blocks:
        if doubts_last and block['end'].any():
            doubts_last = False
            if 'blank' not in block or not block['blank']['action'][block['end']].all():
                warn(
                    f"{what}: a row with 'is_last' is read as a step. If it holds only the final "
                    'observation, set closing_row=True (RLDS), or both offsets to 1 (Dreamer).'
                )
        if doubts_done and 'truncated' in block:
            done_at_limit |= bool((block['truncated'] & block['terminated']).any())
            limit_alone |= bool((block['truncated'] & ~block['terminated']).any())
        yield block
    if done_at_limit and not limit_alone:
        name = layout['terminated',]
        warn(
            f'{what}: {name!r} is set wherever an episode is truncated, so those episodes count as '
            f"terminated. If it only means that the episode is over, set columns={{'end': {name!r}}}."
        )


def check_next_shapes(leaves: dict[Path, np.ndarray], what: object) -> None:
    """Refuses next observations that are shaped otherwise than the observations."""
    for (role, *keys), following in leaves.items():
        if role == 'next_observation' and following.shape != (shape := leaves['observation', *keys].shape):
            raise DataError(
                f'{what}: {"/".join(["observation", *keys])} has shape {shape[1:]} in each row, but the next '
                f"one has {following.shape[1:]}. Map both, or set columns={{'next_observation': None}}."
            )
