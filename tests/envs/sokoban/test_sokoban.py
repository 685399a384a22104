import collections
import copy

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import episodic_trainer as et
from episodic_trainer.envs.sokoban.env import SokobanEnv
from episodic_trainer.envs.sokoban.level_arrays import as_text
from episodic_trainer.envs.sokoban.pictures import TILE

UP, RIGHT, DOWN, LEFT = range(4)
SMALL = '######\n#@$ .#\n######\n'
TALL = '#####\n# . #\n# $ #\n#+$*#\n#   #\n#####\n'


@pytest.fixture
def file(tmp_path):
    def write(content, name='levels.xsb'):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def texts(path):
    return [as_text(level) for level in et.read_sokoban_levels(path)]


def as_sets(level):
    return [frozenset(map(tuple, np.argwhere(level[..., plane]).tolist())) for plane in range(4)]


def slow_step(walls, boxes, player, action):
    rows, columns = [(-1, 0), (0, 1), (1, 0), (0, -1)][action]
    ahead, beyond = ((player[0] + n * rows, player[1] + n * columns) for n in (1, 2))
    if ahead in walls or (ahead in boxes and beyond in walls | boxes):
        return boxes, player
    return (boxes - {ahead} | {beyond} if ahead in boxes else boxes), ahead


@pytest.mark.parametrize('from_file', [False, True])
def test_it_passes_check_env(from_file, file):
    kwargs = {'levels': file(f'{SMALL}\n{TALL}')} if from_file else {}
    check_env(et.make_env('episodic_trainer/Sokoban-v0', kwargs=kwargs).unwrapped)


def test_rewards_worked_by_hand(file):
    env = SokobanEnv(levels=file('#######\n#@$.  #\n#  $. #\n#     #\n#######'), render_mode='ansi')
    env.reset()
    actions = [UP, RIGHT, RIGHT, LEFT, DOWN, RIGHT, DOWN, RIGHT, RIGHT, UP, UP, LEFT]
    steps = [env.step(action) for action in actions]
    assert [step[1] + 0.1 for step in steps] == pytest.approx([0, 1, -1, 0, 0, 1, 0, 0, 0, 0, 0, 11])
    assert [step[2] for step in steps] == [step[4]['solved'] for step in steps] == [False] * 11 + [True]
    assert env.render() == '#######\n#  *@ #\n#   * #\n#     #\n#######\n'


def test_random_play_follows_the_rules():
    env, rng = SokobanEnv(shape=(6, 9), n_boxes=4), np.random.default_rng(0)
    for seed in range(20):
        walls, boxes, goals, (player,) = as_sets(env.reset(seed=seed)[0])
        for action in rng.integers(4, size=60):
            boxes, player = slow_step(walls, boxes, player, action)
            observation, _, terminated, _, _ = env.step(action)
            assert as_sets(observation) == [walls, boxes, goals, {player}]
            assert terminated == (boxes == goals)
            observation[:] = 0  # The caller's array is its own.
            if terminated:
                break


def test_a_level_that_starts_on_its_goals_needs_a_push(file):
    env = SokobanEnv(levels=file('#######\n#@*   #\n#     #\n#######'))
    env.reset()
    ends = [env.step(action)[2] for action in (UP, RIGHT, DOWN, RIGHT, RIGHT, UP, LEFT)]
    assert ends == [False] * 6 + [True]


def test_states_are_values_and_giving_up_truncates(file):
    env = SokobanEnv(levels=file(SMALL))
    env.reset()
    start = env.clone_state()
    env.step(UP)
    assert {env.clone_state()} == {start}
    pushed = env.step(RIGHT)[0]
    assert env.clone_state() != start
    env.restore_state(start)
    env.give_up()
    observation, _, terminated, truncated, _ = env.step(RIGHT)
    assert np.array_equal(observation, pushed) and truncated and not terminated
    env.reset()
    assert not env.step(RIGHT)[3]


@pytest.mark.parametrize(('shape', 'n_boxes'), [((8, 8), 2), ((5, 7), 1), ((7, 6), 3)])
def test_generated_levels_differ_and_can_be_solved(shape, n_boxes):
    levels = [et.generate_sokoban_level(np.random.default_rng(seed), shape, n_boxes) for seed in range(10)]
    assert len(set(map(as_text, levels))) == 10
    for level in levels:
        walls, boxes, goals, (player,) = as_sets(level)
        assert level.shape == (*shape, 4) and len(boxes) == len(goals - boxes) == n_boxes
        seen, pending = set(), collections.deque([(boxes, player)])
        while (state := pending.popleft())[0] != goals:  # With no solution, the queue runs out.
            following = {slow_step(walls, *state, action) for action in range(4)} - seen
            seen |= following
            pending += following


def test_levels_are_padded_chosen_and_shared(file):
    env = SokobanEnv(levels=file(f'{SMALL}\n{TALL}'), render_mode='ansi')
    assert env.observation_space.shape == (6, 6, 4)
    env.reset(options={'level': 0})
    assert env.render() == '######\n' + SMALL + '######\n' * 2
    assert len({env.reset(seed=seed)[0].tobytes() for seed in range(20)}) == 2
    assert copy.deepcopy(env)._levels is env._levels
    assert SokobanEnv(levels=file(SMALL)).observation_space.shape == (3, 6, 4)  # The file has changed.


def test_every_kind_of_square_looks_different(file):
    env = SokobanEnv(levels=file(TALL), render_mode='rgb_array')
    looks = collections.defaultdict(set)
    for observation in (env.reset()[0], None):
        observation = env.step(UP)[0] if observation is None else observation
        tiles = env.render().reshape(6, TILE, 5, TILE, 3)
        for row, column in np.ndindex(6, 5):
            looks[observation[row, column].tobytes()].add(tiles[row, :, column].tobytes())
    assert [len(each) for each in looks.values()] == [1] * 7
    assert len(set.union(*looks.values())) == 7


@pytest.mark.parametrize(
    'content',
    [
        f'; 0\n{SMALL}\n; 1\n{TALL}\n',
        f'#1\n{SMALL}Title: #1 by me@example.org\nSolution\nRR\n\n# 2\n{TALL.rstrip()}',
        f'#########\n# Mine! #\n#########\n\n{SMALL}Comment:\n{TALL}Comment-End:\n\n{TALL}',
        f'Café\n{SMALL}\n{TALL}'.replace('\n', '  \r\n').encode('cp1252'),
        f'{SMALL}\n{TALL}'.replace('\n', '\r').encode('utf-16'),
        f'{SMALL}\n{TALL}'.replace(' ', '\xa0').encode('utf-8-sig'),
        f'{SMALL}\n{TALL}'.translate(str.maketrans('@+$* ', 'pPbB_')),
        '6#|#@$-.#|2(3#)\n\n5#|#-.-#|#-$-#|\n#+$*#|#3-#|5#',
    ],
)
def test_the_ways_of_writing_levels_agree(content, file):
    assert texts(file(content)) == [SMALL, TALL]


def test_the_outside_of_a_ragged_level_becomes_wall(file):
    assert texts(file('  ###\n###.#  *\n#@$ #\n#####')) == ['########\n###.####\n#@$ ####\n########\n']


def test_folders_and_lists_are_read_in_order(file, tmp_path):
    second, first = file(SMALL, 'b.SOK'), file(TALL, 'a.txt')
    file('not levels', 'README.md')
    assert texts(tmp_path) == texts([first, str(second)]) == [TALL, SMALL]


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ('', 'holds no Sokoban level'),
        (f'{TALL}\n{SMALL.replace("@", " ")}', 'line 8: .*0 player'),
        (SMALL.replace('.', ' '), r'1 box\(es\) and 0 goal'),
        (f'{TALL}\n{SMALL.replace(" ", "x")}', "line 8: .*'x'"),
        ('### ##\n#@$ .#\n######', 'open in its row 1, column 4'),
        ('####### .\n#@$$ .#\n#######', 'walled off'),
        ('999999999#|#@$.#', 'larger than 256'),
        ('6#|#@$-.#|2(3#', 'bracket'),
    ],
)
def test_bad_levels_are_located(content, message, file):
    with pytest.raises(et.DataError, match=f'levels.xsb.*{message}'):
        et.read_sokoban_levels(file(content))


def test_mistakes_are_explained(file, tmp_path):
    for mistake, message in [
        (lambda: SokobanEnv(levels=tmp_path), 'holds no .txt'),
        (lambda: SokobanEnv(levels=tmp_path / 'absent'), 'no file or folder'),
        (lambda: SokobanEnv(levels=file(TALL), shape=(5, 5)), r'needs a board of shape \(6, 5\)'),
        (lambda: SokobanEnv(levels=file(TALL), n_boxes=2), 'for generated levels'),
        (lambda: SokobanEnv(levels=file(TALL)).reset(options={'level': 1}), 'no level 1'),
        (lambda: SokobanEnv(shape=(4, 4), n_boxes=1).reset(), 'too small'),
        (lambda: SokobanEnv().step(-1), 'up, right, down, left'),
        (lambda: SokobanEnv().step(0), 'reset'),
        (et.sokoban_from_files, 'sokoban_from_files.levels='),
    ]:
        with pytest.raises(et.UsageError, match=message):
            mistake()
