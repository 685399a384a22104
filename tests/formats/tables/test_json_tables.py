import json

import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import open_dataset, read_episodes
from tests.formats.tables.helpers import plain

pytestmark = pytest.mark.filterwarnings('error')

EPISODES = [
    {'observations': [[1, 2], [3, 4], [5, 6]], 'actions': [1, 0], 'rewards': [0.5, 1], 'terminated': True},
    {'observations': [[7, 8]], 'actions': [2], 'rewards': [-1], 'terminated': False},
]
EXPECTED = [([[1, 2], [3, 4], [5, 6]], [1, 0], [0.5, 1], True), ([[7, 8]], [2], [-1], False)]
STEPS = [
    [
        {'obs': [1, 2], 'action': 1, 'reward': 0.5, 'done': False},
        {'obs': [3, 4], 'action': 0, 'reward': 1, 'done': True},
        {'obs': [5, 6]},
    ],
    [{'obs': [7, 8], 'action': 2, 'reward': -1, 'done': False}],
]


def lines(values):
    return ''.join(json.dumps(value) + '\n' for value in values)


FORMS = {
    'lines': lines(EPISODES),
    'list': json.dumps(EPISODES),
    'indented list': json.dumps(EPISODES, indent=2),
    'indented objects': '\n'.join(json.dumps(each, indent=2) for each in EPISODES),
    'under a key': json.dumps({'env': 'Maze-v0', 'seeds': [1, 2], 'episodes': EPISODES}),
    'by name': json.dumps({'first': EPISODES[0], 'second': EPISODES[1]}),
    'one id, and totals': lines({'episode': 0, 'steps': 9, 'return': 3} | each for each in EPISODES),
    'flags by step': lines([EPISODES[0] | {'terminated': [0, 1]}, EPISODES[1] | {'terminated': [0]}]),
    'steps under a key': lines({'id': 4, 'steps': steps} for steps in STEPS),
    'lists of steps': json.dumps(STEPS),
    'a list of steps to a line': lines(STEPS),
}


@pytest.mark.parametrize('form', FORMS)
def test_whole_episodes(save, form):
    assert plain(save(FORMS[form])) == EXPECTED


def test_a_file_for_each_episode(save, tmp_path):
    for index, episode in enumerate([*EPISODES, EPISODES[1] | {'rewards': [4]}]):
        save(json.dumps(episode, indent=1), f'{index}.json')
    assert plain(tmp_path) == [*EXPECTED, ([[7, 8]], [2], [4], False)]


@pytest.mark.parametrize('border', [{'episode': [0, 1, 1]}, {'done': [0, 1, 0]}])
def test_one_object_of_lists_may_be_a_whole_table(save, border):
    path = save(json.dumps({'obs': [1, 2, 3], 'action': [0, 1, 0], 'reward': [1, 2, 3]} | border))
    assert [each[0] for each in plain(path)] == ([[1], [2, 3]] if 'episode' in border else [[1, 2], [3]])


def test_nested_observations_and_other_names(save):
    episode = {'state': [{'x': 1}, {'x': 2}], 'moves': [1, 0], 'rewards': [3, 4], 'value': [0.5, 0.25]}
    first, _ = read_episodes(save(lines([episode] * 2)), columns={'action': 'moves'})
    steps = first.transition_batch
    assert (steps.observation['x'].tolist(), steps.action.tolist()) == ([1, 2], [1, 0])
    assert steps.agent_info['value'].tolist() == [0.5, 0.25]


def test_row_labels_that_were_sorted_as_text_are_put_back_in_order(save):
    table = {name: {str(t): t * (name == 'obs') for t in range(12)} for name in ('ep', 'obs', 'act', 'rew')}
    assert plain(save(json.dumps(table, sort_keys=True)))[0][0] == list(range(12))


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (
            lines([EPISODES[0], EPISODES[1] | {'actions': [1, 2]}]),
            "line 2: 'rewards' has 1 .* 'actions' has 2",
        ),
        (json.dumps([EPISODES[0], EPISODES[1] | {'rewards': ['x']}]), "episode 2, column 'rewards': 'x'"),
        (lines([{'t': t, 'obs': [1, 2], 'action': [0, 1], 'reward': [1, 1]} for t in (0, 1)]), 'one row per'),
        (
            lines({'ep': 0, 'obs': 1, 'act': 0, 'rew': 0, f'key{t}x': 1} for t in range(3000)),
            'different keys',
        ),
        (json.dumps(EPISODES, indent=1)[:-9], 'not valid JSON'),
    ],
    ids=range(5),
)
def test_a_mistake_is_reported_with_its_place(tmp_path, content, message):
    (tmp_path / 'steps').write_text(content)
    with pytest.raises(DataError, match=f'steps.*{message}'):
        plain(tmp_path / 'steps')


def test_single_values_are_listed_and_a_reward_among_them_gets_a_warning(save):
    facts = {'seed': 3, 'goal': [1, 2, 3, 4, 5], 'final_reward': 7}
    dataset = open_dataset(save(lines([EPISODES[0], EPISODES[1] | facts])))
    with pytest.warns(match="'final_reward' is no part of the rewards"):
        assert [episode.return_ for episode in dataset] == [1.5, -1]
    assert list(dataset.left_out_columns) == list(facts)


@pytest.mark.parametrize('episode', [EPISODES[0], {'steps': STEPS[0]}])
def test_a_total_is_compared_with_the_rewards_of_the_steps(save, episode):
    assert plain(save(lines([episode | {'reward': 1.5}] * 2))) == [EXPECTED[0]] * 2
    with pytest.warns(match='reward .single value.* is no part'):
        assert plain(save(lines([episode | {'reward': 9}] * 2))) == [EXPECTED[0]] * 2


def test_a_single_reward_goes_to_the_last_step(save):
    episode = {'observations': [[1, 2], [3, 4]], 'actions': [1, 0], 'reward': 1.5, 'done': True}
    with pytest.warns(match='line 1: .* on its last step'):
        assert plain(save(lines([episode] * 2))) == [([[1, 2], [3, 4]], [1, 0], [0, 1.5], True)] * 2
    step = {'obs': [1, 2], 'actions': [1, 0], 'reward': 1.5, 'done': True}
    assert plain(save(lines([step] * 2))) == [([[1, 2]], [[1, 0]], [1.5], True)] * 2
