import functools
import pickle

import gin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.array_maps import flip, negate, permute, rotate
from episodic_trainer.functions.symmetries import RandomSymmetry, Symmetry, add_symmetries, square_symmetries
from episodic_trainer.functions.windows import windows

MIRROR = Symmetry(flip, {'policy': flip})
CYCLE = functools.partial(permute, order=[1, 2, 0])


def position(count=1):
    rows = Batch(
        input=np.array([[1, 0, 0]]),
        target={'policy': np.array([[0.7, 0.3, 0]]), 'value': np.array([[0.5]])},
        mask={'policy': np.array([[True, True, False]]), 'value': None},
    )
    return rows.map(lambda array: array.repeat(count, axis=0)).replace(weight=np.arange(count))


def test_a_mirror_moves_board_policy_and_legal_moves_together():
    rows = add_symmetries(position(), [MIRROR])
    assert rows.input.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert rows.target['policy'].tolist() == [[0.7, 0.3, 0], [0, 0.3, 0.7]]
    assert rows.mask['policy'].tolist() == [[1, 1, 0], [0, 1, 1]]
    assert (rows.target['value'].tolist(), rows.weight.tolist()) == ([[0.5], [0.5]], [0, 0])
    assert rows.mask['value'] is None


def test_symmetries_from_gin():
    gin.parse_config("""
        add_symmetries.symmetries = [@Symmetry()]
        Symmetry.input = @flip
        Symmetry.heads = {'policy': @permute}
        permute.order = (1, 2, 0)
    """)
    rows = add_symmetries(position().replace(mask=None))
    assert (rows.input[1].tolist(), rows.target['policy'][1].tolist()) == ([0, 0, 1], [0.3, 0, 0.7])
    assert rows.mask is None


def test_axes_count_within_a_row():
    boards = np.array([[[1, 2], [3, 4]]])
    assert flip(boards, 0).tolist() == permute(boards, [1, 0], 0).tolist() == [[[3, 4], [1, 2]]]
    assert flip(boards, 1).tolist() == flip(boards).tolist() == [[[2, 1], [4, 3]]]
    assert rotate(boards).tolist() == rotate(boards, -1, (1, 0)).tolist() == [[[2, 4], [1, 3]]]


def test_windows_are_moved_step_by_step_and_keep_their_state():
    steps = np.arange(15).reshape(5, 3)
    rows = Batch({'board': steps, 'state': steps}, steps / 2, steps % 2)
    symmetry = Symmetry(*[functools.partial(flip, axis=0)] * 2)
    moved = symmetry(windows(rows, 3))
    np.testing.assert_equal(vars(moved), vars(windows(symmetry(rows), 3)))
    assert moved.input['board'][1].tolist() == [[11, 10, 9], [14, 13, 12], [0, 0, 0]]
    assert moved.input['state'].tolist() == [[0, 1, 2], [9, 10, 11]]
    assert add_symmetries(windows(rows, 3), symmetry).valid.tolist() == [[1, 1, 1], [1, 1, 0]] * 2


@given(st.permutations(range(4)), st.sampled_from([(4,), (4, 1)]), st.sampled_from(['i4', 'f4']))
def test_labels_follow_their_one_hot_rows(order, shape, dtype):
    function = functools.partial(permute, order=order)
    rows = Batch(np.eye(4), np.arange(4, dtype=dtype).reshape(shape), np.eye(4, dtype=bool))
    moved = Symmetry(function, function)(rows)
    assert (moved.target.shape, moved.target.dtype) == (shape, dtype)
    assert moved.target.ravel().tolist() == moved.input.argmax(1).tolist() == moved.mask.argmax(1).tolist()


def test_negating_a_target_does_not_negate_its_mask():
    rows = Batch(np.ones((2, 1)), np.ones((2, 2)), np.array([[1.0, 1.0], [0.0, 0.0]]))
    moved = Symmetry(np.negative, np.negative)(rows)
    assert (moved.target.tolist(), moved.mask.tolist()) == ([[-1, -1]] * 2, [[1, 1], [0, 0]])
    with pytest.raises(UsageError, match='must only move elements'):
        Symmetry(None, np.negative)(rows.replace(mask=np.eye(2)))


@given(st.permutations(['up', 'right', 'down', 'left']))
def test_square_symmetries_keep_every_layout_in_step_with_the_board(directions):
    def describe(board):
        around = {'up': board[1, 2], 'down': board[3, 2], 'left': board[2, 1], 'right': board[2, 3]}
        return {
            'grid': np.stack([board, -board], axis=2),
            'planes': np.stack([board, -board]),
            'flat': np.append(board, 99),
            'moves': np.array([around[name] for name in directions]),
        }

    board = np.arange(25.0).reshape(5, 5)
    heads = {name: row[None] for name, row in describe(board).items()}
    symmetries = square_symmetries({name: name for name in heads}, directions=directions)
    rows = add_symmetries(Batch(board[None], heads, heads), pickle.loads(pickle.dumps(symmetries)))
    expected = [np.rot90(side, turns).tolist() for side in (board, board.T) for turns in range(4)]
    assert sorted(rows.input.tolist()) == sorted(expected)
    for index, image in enumerate(rows.input):
        for name, row in describe(image).items():
            assert rows.target[name][index].tolist() == rows.mask[name][index].tolist() == row.tolist()


def test_each_row_gets_one_random_symmetry_in_all_its_fields():
    batch = position(3000)
    moved = RandomSymmetry([MIRROR, Symmetry(CYCLE, {'policy': CYCLE})])(batch, None)
    rows = np.concatenate([moved.input, moved.target['policy'], moved.mask['policy']], axis=1)
    kinds, counts = np.unique(rows, axis=0, return_counts=True)
    assert kinds.tolist() == [
        [0, 0, 1, 0, 0.3, 0.7, 0, 1, 1],
        [0, 0, 1, 0.3, 0, 0.7, 1, 0, 1],
        [1, 0, 0, 0.7, 0.3, 0, 1, 1, 0],
    ]
    np.testing.assert_allclose(counts, 1000, atol=100)
    assert moved.weight is batch.weight
    np.testing.assert_equal(vars(batch), vars(position(3000)))


def test_random_symmetries_repeat_and_resume():
    def draw(transform):
        return transform(windows(position(60), 2), None).input.tolist()

    first, second = RandomSymmetry([MIRROR], seed=1), RandomSymmetry([MIRROR], seed=2)
    start = draw(first)
    assert draw(RandomSymmetry([MIRROR], seed=1)) == start != draw(second)
    assert all(window[0] == window[1] for window in start)
    second.set_state(first.get_state())
    assert draw(first) == draw(second) != start


@pytest.mark.parametrize(
    ('call', 'message'),
    [
        (lambda: Symmetry('flip'), 'array maps'),
        (lambda: Symmetry(flip, {'polcy': flip})(position()), "Did you mean 'policy'"),
        (lambda: Symmetry({'board': flip})(position()), 'nested more deeply'),
        (lambda: Symmetry(CYCLE, CYCLE)(position()), r"target\['value'\]: order must hold"),
        (lambda: Symmetry(rotate)(position()), 'no axis 1'),
        (lambda: Symmetry(rotate)(Batch(np.ones((1, 2, 3)), None, None)), 'square board'),
        (lambda: Symmetry(flip, flip)(Batch(np.eye(2), np.array([[0], [1]]), None)), 'integer labels'),
        (lambda: Symmetry(flip, flip)(Batch(np.eye(2), np.arange(2), np.ones(2))), 'integer labels'),
        (lambda: add_symmetries(position(), square_symmetries), r'@square_symmetries\(\)'),
        (lambda: add_symmetries(position(), square_symmetries(input='flat')), "layout 'flat'"),
        (lambda: square_symmetries('cells'), "one of 'grid'"),
        (lambda: square_symmetries(directions=['up']), 'in some order'),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_negate_mirrors_signed_inputs_and_refuses_unsigned_ones():
    assert negate(np.array([[1.5, -2]])).tolist() == [[-1.5, 2]]
    with pytest.raises(UsageError, match='signed'):
        negate(np.ones((1, 2), np.uint8))
