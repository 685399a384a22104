import subprocess
import sys

import numpy as np
import pytest

from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.ensembles import ensemble_statistics, mask_bootstrap, target_ensemble
from episodic_trainer.functions.masks import mask_action_taken
from episodic_trainer.functions.returns import target_return
from tests.functions.episodes import numbered


def test_every_member_gets_the_target():
    assert target_ensemble(numbered([1, 2]), target_return, 3).tolist() == [[[3]] * 3, [[2]] * 3]


def test_members_get_independent_shares_of_whole_rows():
    mask = mask_bootstrap(numbered(np.zeros(10_000)), np.zeros((10_000, 2, 3)), probability=0.3)
    assert (mask.shape, mask.dtype) == ((10_000, 2, 3), np.float32)
    assert (mask == mask[..., :1]).all()
    np.testing.assert_allclose(mask[..., 0].mean(axis=0), 0.3, atol=0.02)
    assert (mask[:, 0] * mask[:, 1]).mean() == pytest.approx(0.09, abs=0.02)


def test_the_draw_depends_on_the_seed_and_the_content_alone():
    def draw(first=0, seed=0):
        return mask_bootstrap(numbered([1] * 20, first=first), np.zeros((20, 3)), seed=seed).tolist()

    assert draw(first=1) != draw() != draw(seed=1)
    program = (
        'import numpy as np; from episodic_trainer.core.episodes import Episode;'
        'from episodic_trainer.functions.ensembles import mask_bootstrap;'
        'episode = Episode.from_arrays(np.arange(21), 100 + np.arange(20), [1] * 20);'
        'print(mask_bootstrap(episode, np.zeros((20, 3))).tolist())'
    )
    assert subprocess.check_output([sys.executable, '-c', program], text=True).strip() == str(draw())


@pytest.mark.parametrize('shape', [(3, 3, 3), (3, 3)], ids=['per action', 'labels'])
def test_another_mask_multiplies_each_member(shape):
    episode = Episode.from_arrays([0, 1, 2], [2, 0, 0], [0, 0, 0], action_space_size=3)
    drawn = mask_bootstrap(episode, np.zeros((3, 3)))
    expected = [
        [[share * (a == taken) for a in range(3)] for share in drawn[t]] for t, taken in enumerate([2, 0, 0])
    ]
    assert mask_bootstrap(episode, np.zeros(shape), mask=mask_action_taken).tolist() == expected


def test_a_bare_mask_applies_to_steps():
    mask = mask_bootstrap(numbered([0, 0]), np.zeros((2, 2, 1)), 1, mask=lambda *_: np.array([1, 0]))
    assert mask.tolist() == [[[1], [1]], [[0], [0]]]


def test_statistics_are_over_members():
    mean, deviation = ensemble_statistics({'q': np.array([[[1, 5], [3, 5]]])})
    assert (mean['q'].tolist(), deviation['q'].tolist()) == ([[2, 5]], [[1, 0]])


def test_arrays_without_members_are_refused():
    with pytest.raises(UsageError, match='target_ensemble'):
        mask_bootstrap(numbered([0]), np.zeros(1))
    with pytest.raises(UsageError, match=r'q is \(4,\)'):
        ensemble_statistics({'q': np.zeros(4)})
