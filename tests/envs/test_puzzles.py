"""The puzzles, against facts that are known from elsewhere."""

import copy

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.puzzles.cube import MOVES, CubeEnv
from episodic_trainer.envs.puzzles.sliding import SlidingPuzzleEnv

SUPERFLIP = "U R2 F B R B2 R U2 L B2 R U' D' R2 F R' L B2 U2 F2"


def layers(env, depth):
    """Returns the states at each distance from the goal."""
    found, n_actions = [{env.reset(options={'goal': True})[0].tobytes()}], env.action_space.n
    while len(found) <= depth and found[-1]:
        states = np.frombuffer(b''.join(found[-1]), np.uint8).reshape(len(found[-1]), -1).repeat(n_actions, 0)
        actions = np.arange(len(states)) % n_actions
        found.append({*map(bytes, env.array_step(states, actions, actions).states)}.difference(*found[-2:]))
    return found


@pytest.mark.parametrize(
    ('env', 'counts'),
    [
        (CubeEnv(), [1, 12, 114, 1068, 10011]),
        (SlidingPuzzleEnv(), [1, 2, 4, 10, 24, 54, 107, 212, 446, 946, 1948]),
        (SlidingPuzzleEnv(rows=3, columns=3), [1, 2, 4, 8, 16, 20, 39, 62, 116, 152, 286]),
    ],
)
def test_the_states_at_each_depth_are_as_many_as_is_known(env, counts):
    assert [*map(len, layers(env, len(counts) - 1))] == counts


@pytest.mark.parametrize('shape', [(2, 3), (3, 2)])
def test_reset_gives_the_boards_that_can_be_solved_and_no_others(shape):
    env = SlidingPuzzleEnv(rows=shape[0], columns=shape[1])
    found = layers(env, 99)
    reachable = set().union(*found)
    assert (len(reachable), len(found) - 2) == (360, 21)
    assert {env.reset(seed=seed)[0].tobytes() for seed in range(100)} <= reachable - found[0]
    for board in reachable:
        env.reset(options={'board': [*board]})


@pytest.mark.parametrize(('turns', 'order'), [('F', 4), ('R U', 105), ("R U'", 63), ("R U2 D' B D'", 1260)])
def test_sequences_of_turns_have_their_known_orders(turns, order):
    env, names = CubeEnv(), turns.replace('U2', 'U U').split()
    env.reset(options={'goal': True})
    solved = [[env.step(MOVES.index(name))[2] for name in names][-1] for _ in range(order)]
    assert solved.index(True) == order - 1


def test_turns_are_clockwise_and_the_superflip_flips_only_the_edges():
    env = CubeEnv(render_mode='ansi')
    env.reset(options={'scramble': 'R'})
    stickers = env.stickers()
    assert ''.join('URFDLB'[x] for x in stickers) == 'UUFUUFUUFRRRRRRRRRFFDFFDFFDDDBDDBDDBLLLLLLLLLUBBUBBUBB'
    assert env.render().splitlines()[3] == 'L L L F F D R R R U B B'
    env.reset(options={'scramble': SUPERFLIP})
    faces = env.stickers().reshape(6, 9)
    assert ((faces == np.arange(6)[:, None]) == (np.arange(9) % 2 == 0)).all()


def test_the_blank_moves_as_named_and_a_blocked_move_changes_nothing():
    env = SlidingPuzzleEnv(rows=2, columns=3, render_mode='ansi')
    assert env.reset(options={'goal': True})[1]['action_mask'].tolist() == [False, True, True, False]
    for action in (1, 0, 2):
        assert env.step(action)[1:4] == (-1, False, False)
    assert env.render() == '1 4 2\n3 . 5'
    assert [env.step(action)[2] for action in (0, 3)] == [False, True]


@pytest.mark.parametrize(
    ('id', 'kwargs'), [('Cube', {}), ('SlidingPuzzle', {}), ('SlidingPuzzle', {'rows': 17, 'columns': 16})]
)
def test_observations_fit_their_space_and_pictures_follow_them(id, kwargs):
    env = et.make_env(f'episodic_trainer/{id}-v0', kwargs=kwargs, render_mode='rgb_array')
    observation, info = env.reset(seed=0)
    before = env.render()
    following = env.step(int(np.argmax(info.get('action_mask', 1))))[0]
    assert observation in env.observation_space and (observation != following).any()
    assert before.dtype == np.uint8 and (env.render() != before).any()


@pytest.mark.parametrize(
    ('env', 'options', 'message'),
    [
        (SlidingPuzzleEnv(rows=2, columns=2), {'board': [0, 2, 1, 3]}, 'cannot be solved'),
        (SlidingPuzzleEnv(rows=2, columns=2), {'board': [0, 1, 1, 3]}, 'from 0 to 3 once'),
        (CubeEnv(), {'scramble': 'R x'}, 'A turn'),
        (CubeEnv(), {'scrambel': 'R'}, 'scramble'),
    ],
)
def test_bad_starts_are_refused(env, options, message):
    with pytest.raises(et.UsageError, match=message):
        env.reset(options=options)


def test_a_deep_copy_has_its_own_random_numbers():
    env = CubeEnv()
    env.reset(seed=0)
    np.testing.assert_array_equal(copy.deepcopy(env).reset()[0], env.reset()[0])
