"""Speaks up where a file of flat steps leaves open which convention it follows."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows.blocks import Rows
from episodic_trainer.formats.rows.columns import Columns, Layout, Path, given_roles, used_names
from episodic_trainer.formats.rows.cutter import Alignment
from episodic_trainer.formats.rows.names import has_word, normalise

_NOT_A_REWARD = (
    r'infos?|metadata|cum\w*|total|sum|mean|avg|average|running|ep|episodes?|episodic|to_go|prev\w*|last|next|'
    r'pred\w*|expected|norm\w*|scaled?|threshold|min|max|std|type|name'
)
"""Words that mark a sum, an estimate or a setting, or what an environment reports beside the reward."""


def report_no_borders(what: object, *, is_alone: bool) -> None:
    """Refuses a lone file in which nothing shows where episodes end. Of several, each is an episode."""
    problem = 'nothing shows where episodes end: there is no episode, terminated, done or truncated column'
    if is_alone:
        raise DataError(
            f"{what}: {problem}. Name one, as in columns={{'episode': 'run'}}; or, if the file is one "
            "episode, set columns={'episode': None}."
        )
    warn(
        f'{what}: {problem}. Each file is read as one truncated episode. To confirm that, '
        "add 'episode': None to columns."
    )


def watch_flags(
    blocks: Iterable[Rows], layout: Layout, columns: Columns | None, alignment: Alignment, what: object
) -> Iterator[Rows]:
    """Passes `blocks` on, warning about flags whose names mean different things in different tools."""
    has_next = bool(used_names(layout, 'next_observation'))
    unstated = {'end', 'terminated'}.difference(given_roles(columns))
    guessed = {role: normalise(name) for role in unstated for name in used_names(layout, role)}
    doubts_last = guessed.get('end') == 'is_last' and not (alignment.always_closes or has_next)
    doubts_done = guessed.get('terminated') in ('done', 'dones', 'is_done', 'next_done')
    done_at_limit = limit_alone = False
    if layout.get(('terminated',)) == 'next.done' and ('episode',) in layout:
        blocks = _done_once(blocks)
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


def _done_once(blocks: Iterable[Rows]) -> Iterator[Rows]:
    """Keeps the last of an episode's flags in a row. Some of LeRobot's datasets set it in the last two."""
    filled = (block for block in blocks if len(block['terminated']))
    for block, following in itertools.pairwise(itertools.chain(filled, [{}])):
        done, ids = (
            np.concatenate([block[role], following.get(role, block[role][:0])[:1]])
            for role in ('terminated', 'episode')
        )
        goes_on = np.append(done[1:] & (ids[1:] == ids[:-1]), False)
        yield {**block, 'terminated': (done & ~goes_on)[: len(block['terminated'])]}


def watch_rewards(
    blocks: Iterable[Rows], layout: Layout, columns: Columns | None, what: object
) -> Iterator[Rows]:
    """Passes `blocks` on, warning if another column holds a reward in a row whose own reward is 0."""
    suspects = {
        path: leaf
        for path, leaf in layout.items()
        if path[0] == 'agent_info'
        and 'reward' not in given_roles(columns)
        and _may_be_reward(used_names({path: leaf})[0])
    }
    for block in blocks:
        for path in list(suspects):
            values: Any = functools.reduce(operator.getitem, path, block)
            if np.nan_to_num(values)[block['reward'] == 0].any():
                name = used_names({path: suspects.pop(path)})[0]
                warn(
                    f'{what}: {name!r} is not 0 in rows where {layout["reward",]!r} is, but only the latter '
                    f"is the reward. Add them up in the file, or choose with columns={{'reward': {name!r}}}."
                )
        yield block


def report_unread_rewards(names: Iterable[str], columns: Columns | None, what: object) -> None:
    """Warns if any of the `names` that are left out seems to hold rewards."""
    lost = [repr(name) for name in names if _may_be_reward(name)]
    if lost and not given_roles(columns).keys() & {'reward', 'agent_info'}:
        warn(
            f'{what}: {brief(lost)} is no part of the rewards, as it does not hold one number for each step. '
            "Add it to the steps' rewards in the file, or name the right ones: columns={'reward': ...}."
        )


def _may_be_reward(name: str) -> bool:
    return has_word(name, 'rew|rewards?') and not has_word(name, _NOT_A_REWARD)


def check_next_shapes(leaves: dict[Path, np.ndarray], what: object) -> None:
    """Refuses next observations that are shaped otherwise than the observations."""
    for (role, *keys), following in leaves.items():
        if role == 'next_observation' and following.shape != (shape := leaves['observation', *keys].shape):
            raise DataError(
                f'{what}: {"/".join(["observation", *keys])} has shape {shape[1:]} in each row, but the next '
                f"one has {following.shape[1:]}. Map both, or set columns={{'next_observation': None}}."
            )
