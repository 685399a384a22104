import numpy as np
import pytest

import episodic_trainer as et


def add(queue, start, stop):
    numbers = np.arange(start, stop)
    queue.add_all([({'input': numbers, 'target': {'twice': 2 * numbers}, 'mask': None}, [])])
    numbers[:] = -1


def draw(queue, size, seed=0):
    rows = queue.draw_rows(1, size, np.random.default_rng(seed))
    assert rows['mask'] is None and (rows['target']['twice'] == 2 * rows['input']).all()
    return rows['input'].tolist()


def test_each_row_is_drawn_once_before_any_is_drawn_again():
    queue = et.RowQueue()
    add(queue, 0, 20)
    add(queue, 20, 30)
    first = draw(queue, 25)
    add(queue, 30, 40)
    second = draw(queue, 30)
    assert first != sorted(first) and sorted(first + second[:15]) == [*range(40)]
    assert second[:15] != second[15:] and sorted(second[:15]) == sorted(second[15:])


def test_the_oldest_rows_are_dropped_and_other_kinds_refused():
    queue = et.RowQueue(capacity=10)
    for start in range(0, 35, 7):
        add(queue, start, start + 7)
    with pytest.raises(et.UsageError, match='float64'):
        add(queue, 0.0, 3)
    assert (len(queue), queue.n_added, sorted(draw(queue, 10))) == (10, 35, [*range(25, 35)])


def test_a_restored_queue_goes_on_alike_from_any_point():
    steps = [
        (add, 0, 9),
        (add, 9, 20),
        (draw, 7),
        (draw, 5),
        (add, 20, 30),
        (add, 30, 33),
        (draw, 40),
        (draw, 3),
    ]
    unbroken, broken = et.RowQueue(16), et.RowQueue(16)
    for function, *arguments in steps:
        state, broken = broken.get_state(), et.RowQueue(16)
        broken.set_state(state)
        assert function(broken, *arguments) == function(unbroken, *arguments)


def test_saving_does_not_change_the_length():
    queue = et.RowQueue()
    add(queue, 0, 9)
    draw(queue, 7)
    add(queue, 9, 12)
    assert len(queue) == 5
    queue.get_state()
    assert len(queue) == 5


def test_empty_stacks_change_nothing_and_uneven_ones_are_refused():
    queue = et.RowQueue()
    add(queue, 0, 0)
    add(queue, 0, 3)
    draw(queue, 3)
    add(queue, 3, 3)
    with pytest.raises(et.UsageError, match='same number of rows'):
        queue.add_all([({'input': [1, 2], 'target': {'twice': [2]}, 'mask': None}, [])])
    assert (len(queue), queue.row_bytes, sorted(draw(queue, 3))) == (3, 16, [0, 1, 2])
