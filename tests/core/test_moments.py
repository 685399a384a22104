import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from episodic_trainer.core.moments import RunningMoments


def test_two_workers_merge():
    total = RunningMoments()
    for rows in ([1, 2], [], [3, 4]):
        worker = RunningMoments()
        worker.update(rows)
        total.merge(worker)
    assert (total.count, total.mean, total.variance) == (4, 2.5, 1.25)


@given(st.lists(st.integers(0, 20), max_size=5), st.sampled_from([0, 1e8]))
def test_any_split_matches_numpy_even_far_from_zero(cuts, offset):
    rows = offset + np.random.default_rng(0).normal(size=(20, 2, 3))
    moments = RunningMoments((3,))
    for part in np.split(rows, sorted(cuts)):
        moments.update(part)
    assert moments.count == 40
    np.testing.assert_allclose(moments.mean, rows.mean(axis=(0, 1)))
    np.testing.assert_allclose(moments.variance, rows.var(axis=(0, 1)), rtol=1e-6)


def test_a_saved_state_is_not_changed_by_later_rows():
    moments = RunningMoments()
    moments.update([1, 3])
    state = moments.get_state()
    moments.update([100])
    moments.set_state(state)
    assert (moments.count, moments.mean, moments.variance) == (2, 2, 1)
