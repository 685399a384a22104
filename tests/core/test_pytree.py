import collections

import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import Structure

Pair = collections.namedtuple('Pair', 'left right')
Swapped = collections.namedtuple('Swapped', 'right left')


@pytest.mark.parametrize('ours', [dict, collections.OrderedDict, Pair, Swapped])
@pytest.mark.parametrize('theirs', [dict, collections.OrderedDict, Pair, Swapped])
def test_names_pair_whatever_their_order(ours, theirs):
    total = pytree.tree_map(lambda x, y: x + y, ours(right=1, left=2), theirs(left=20, right=10))
    assert total == ours(right=11, left=22)
    assert type(total) is (dict if ours is collections.OrderedDict else ours)


@pytest.mark.parametrize('theirs', [[1, 2], (1, 2), Pair(1, 2)])
def test_sequences_of_one_length_are_the_same_shape(theirs):
    for ours in ([0, 0], (0, 0), Pair(0, 0)):
        assert Structure(ours).flatten(theirs) == [1, 2]


def test_paths_and_labels():
    structure = Structure({'b': [0, None], 'a': Pair(0, 0)})
    assert structure.paths == ['a/left', 'a/right', 'b/0', 'b/1']
    assert structure.label('target', 2) == "target['b'][0]"
    assert structure.unflatten(range(4)) == {'a': Pair(0, 1), 'b': [2, 3]}
    assert Structure(0).paths == ['']
    assert pytree.named_leaves({'a': [1, None]}) == {'a/0': 1}


def test_one_option_stands_for_every_leaf_beneath_it():
    structure = Structure({'a': (0, 0), 'b': 0})
    assert structure.broadcast('x', 'loss') == ['x', 'x', 'x']
    assert structure.broadcast({'b': 'y', 'a': 'x'}, 'loss') == ['x', 'x', 'y']
    assert structure.broadcast({'a': ['x', 'y']}, 'loss', default=None) == ['x', 'y', None]
    assert structure.broadcast(['x'], 'loss', lists=True) == [['x']] * 3


@pytest.mark.parametrize(
    ('tree', 'message'),
    [
        ({'value': 0}, "mask lacks the key 'policy'"),
        ({'value': 0, 'polcy': 0}, "extra key 'polcy'.*Did you mean 'policy'"),
        (
            {'value': 0, 'policy': [0]},
            r"mask\['policy'\] should be a sequence of 2, but it is a sequence of 1",
        ),
        (np.zeros(3), r'should be a dict.*an array of shape \(3,\)'),
        ([0, 0], 'should be a dict'),
    ],
)
def test_a_different_nesting_is_explained(tree, message):
    with pytest.raises(UsageError, match=message):
        Structure({'value': 0, 'policy': (0, 0)}).flatten(tree, 'mask')


def test_stack_concatenate_and_take_keep_none():
    stacked = pytree.stack([{'x': 1, 'y': None}, {'y': None, 'x': 2}])
    joined = pytree.concatenate([stacked, pytree.take(stacked, slice(1))])
    assert (joined['x'].tolist(), joined['y']) == ([1, 2, 1], None)


def test_containers_are_rebuilt_as_their_own_kind_or_without_lists():
    for node, expected in [([1, 2], [-1, -2]), ((1, 2), (-1, -2)), (Pair(1, 2), Pair(-1, -2))]:
        negated = pytree.map_children(lambda x: -x, node)
        assert (negated, type(negated)) == (expected, type(expected))
    tree = pytree.without_lists({'b': [1, Pair([2], None)], 'a': []})
    assert tree == {'b': (1, ((2,), None)), 'a': ()} and tree['b'][1].left == (2,)
