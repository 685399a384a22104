import pickle
import sys

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.head_kinds import HeadDescription

S = et.TensorSignature


@pytest.mark.parametrize(
    ('kind', 'output', 'mode', 'mean', 'std'),
    [
        (et.ValueKind(), [3, -1], [3, -1], [3, -1], [0, 0]),
        (et.CategoricalKind(), [[0.2, 0.8], [1, 0]], [1, 0], [0.8, 0], [0.4, 0]),
        (et.BernoulliKind(), [0.2, 0.9], [0, 1], [0.2, 0.9], [0.4, 0.3]),
        (et.NormalKind(), [[1, -2], [0.5, 0.1]], [1, -2], [1, -2], [0.5, 0.1]),
        (et.CandidateKind(), [[1, 5], [2, 5]], [1, 5], [1.5, 5], [0.5, 0]),
    ],
)
def test_modes_and_samples(kind, output, mode, mean, std):
    output, rng = np.float32(output), np.random.default_rng(0)
    samples = np.array([kind.sample(output, rng) for _ in range(2000)])
    assert kind.mode(output).tolist() == mode
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], [mean, std], atol=0.03)


@pytest.fixture
def define(monkeypatch):
    """Defines a class named Scaled in a module, for one test."""
    monkeypatch.setattr(HeadDescription, '_classes', dict(HeadDescription._classes))
    return lambda module, name='Scaled': type(name, (et.HeadActivation,), {'__module__': module})


def load(name):
    return type(et.HeadActivation.from_config({'kind': name, 'options': {}}))


def test_a_bare_name_means_the_built_in_class_or_else_the_only_one(define):
    mine, _ = define('mine'), define('mine', 'Gaussian')
    assert mine().get_config()['kind'] == 'mine.Scaled'
    assert (load('Scaled'), load('__main__.Scaled'), load('Gaussian')) == (mine, mine, et.Gaussian)
    theirs = define('theirs')
    assert (load('mine.Scaled'), load('theirs.Scaled')) == (mine, theirs)
    with pytest.raises(et.UsageError, match=r"any of \['mine.Scaled', 'theirs.Scaled'\]"):
        load('Scaled')


@pytest.mark.parametrize('name', ['this.Scaled', '__main__.Gaussian', 'NormalKind'])
def test_an_unknown_name_is_neither_imported_nor_taken_for_another_class(define, name):
    define('mine')
    with pytest.raises(et.UsageError, match=f"'{name}' is not defined"):
        load(name)
    assert 'this' not in sys.modules


def test_signatures_carry_kinds_outside_equality():
    plain = et.NetworkSignature(S((1,)), S((2, 3)), target=S((3,)))
    stated = et.NetworkSignature(S((1,)), S((2, 3)), target=S((3,)), kinds=et.Gaussian(0.5))
    assert (stated, hash(stated), stated.heads) == (plain, hash(plain), plain.heads)
    for other in (pickle.loads(pickle.dumps(stated)), et.NetworkSignature.from_state(stated.get_state())):
        assert (type(other.heads[0].kind), other.kinds.min_std) == (et.NormalKind, 0.5)
    acting = stated.for_acting()
    assert (type(acting.heads[0].kind), acting.kinds) == (et.NormalKind, None)
    with pytest.raises(et.UsageError, match='kinds must hold objects'):
        et.NetworkSignature(S((1,)), S((3,)), kinds=et.Gaussian)
