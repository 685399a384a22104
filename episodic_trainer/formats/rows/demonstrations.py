"""The columns of demonstrations, which may have no rewards, and of which only some may be wanted."""

import difflib
import functools
from collections.abc import Sequence

from episodic_trainer.formats.inputs import Inputs
from episodic_trainer.formats.inventory import brief
from episodic_trainer.formats.io.remarks import warn
from episodic_trainer.formats.rows import columns as roles
from episodic_trainer.formats.rows.columns import Columns, Layout, given_roles, nest, roles_in, used_names
from episodic_trainer.formats.rows.names import has_word, later_twins, normalise

_LIKE_A_REWARD = (
    r'rews?|rwds?|rets?|\w*reward\w*|returns?|scores?|payoffs?|costs?|profits?|gains?|utility|pnl'
)
_NOT_SEEN = r'actions?|acts?|next|future|infos?|values?|advantages?|done|dones|success|terminals?|rtg'
"""Words for what a demonstrator cannot have seen before acting."""
_OUTCOMES = {
    'reward': ['next_reward'],
    'terminated': ['next_terminated', 'next_done'],
    'end': ['next_done'],
    'truncated': ['next_truncated'],
    'solved': ['next_success'],
}
"""LeRobot's names for what a step led to."""


def resolve(names: Sequence[str], columns: Columns | None, *, is_table: bool) -> Layout:
    """Like `columns.resolve`, but rewards may be absent unless some name looks like theirs.

    Only where nothing is named or given as the reward do LeRobot's names fill the roles that are left.
    """
    given = given_roles(columns)
    if 'reward' in given or 'reward' in roles_in(names):
        return roles.resolve(names, columns, is_table=is_table)
    layout = roles.resolve(names, given | {'reward': None}, is_table=is_table)
    taken = {*used_names(layout)}.difference(used_names(layout, 'agent_info')).union(later_twins(names))
    free = {normalise(name): name for name in names if name not in taken}
    for role, spellings in _OUTCOMES.items():
        if (found := [each for each in spellings if each in free]) and (role,) not in layout:
            given = {role: free.pop(found[0])} | given
    if not any(map(_is_like_a_reward, names)):
        given = {'reward': None} | given
    return roles.resolve(names, given, is_table=is_table)


@functools.lru_cache(maxsize=1 << 16)
def _is_like_a_reward(name: str) -> bool:
    words = normalise(name).split('_')
    long_words = [word for word in words if len(word) > 4 and word != 'forward']
    if difflib.get_close_matches('reward', long_words, 1, 0.75):
        return True
    is_placed = roles_in([name]) - {'reward'} or words[0] == 'next'  # As 'obs_r' and 'state/score' are.
    return not is_placed and (words == ['r'] or has_word(name, _LIKE_A_REWARD))


def report_no_rewards(layout: Layout, columns: Columns | None, what: object) -> None:
    """Warns if there are no rewards, but there are columns of unknown meaning that could hold them."""
    unknown = [leaf for (role, *keys), leaf in layout.items() if role == 'agent_info' and len(keys) == 1]
    names = [repr(name) for name in unknown if isinstance(name, str)]
    if names and ('reward',) not in layout and 'reward' not in given_roles(columns):
        warn(
            f'{what}: nothing is named as the reward, so rewards are 0. If they are in {brief(names)}, name '
            "it with columns={'reward': ...}. If there are none, set columns={'reward': None}."
        )


def observing_the_rest(names: Sequence[str], columns: Columns | None) -> Columns:
    """Returns `columns` with an observation: a dict of all the names that stand for nothing else."""
    given = given_roles(columns)
    if 'observation' in given:
        return given
    placeholder = {'observation': '(none)', 'next_observation': None}
    layout = resolve([*names, '(none)'], given | placeholder, is_table=False)
    rest = [] if 'agent_info' in given else used_names(layout, 'agent_info')
    taken = set(used_names(layout)).difference(rest).union(later_twins(names))
    seen = [n for n in names if n not in taken and not has_word(n, _NOT_SEEN) and not _is_like_a_reward(n)]
    if not seen:
        return given
    twins = {twin: name for name, twin in later_twins(names).items()}
    following = nest({tuple(n.split('/')): twins[n] for n in seen}) if twins.keys() >= set(seen) else None
    return {
        'observation': nest({tuple(n.split('/')): n for n in seen}),
        'next_observation': following,
    } | given


def skip_inputs(layout: Layout, inputs: Inputs) -> set[str]:
    """Takes the leaves that `inputs` does not want out of `layout`, and returns the names that they had."""
    before = set(used_names(layout))
    wanted = inputs.choose('/'.join(keys) for role, *keys in layout if role == 'observation')
    for role, *keys in list(layout):
        if role in ('observation', 'next_observation') and '/'.join(keys) not in wanted:
            del layout[role, *keys]
    return before.difference(used_names(layout))
