import itertools

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.collection.elo import fit_elo, independent_games, margin, update_elo


def test_two_players_follow_the_formula_with_one_more_draw():
    ratings, covariance = fit_elo(np.array([[0, 24.5], [74.5, 0]]), {0: 1000})
    assert ratings == pytest.approx([1000, 1000 + 400 * np.log10(3)])
    assert margin(covariance, 1, 0) == pytest.approx(1.96 * 400 / np.log(10) / np.sqrt(100 * 0.25 * 0.75))


def test_a_clean_sweep_stays_finite():
    assert fit_elo(np.array([[0, 0], [1e6, 0]]), {0: 0})[0][1] == pytest.approx(400 * np.log10(2e6 + 1))


def test_ratings_are_those_of_zermelos_iteration():
    points = np.random.default_rng(0).integers(0, 30, (5, 5)) * (1 - np.eye(5)) * [1, 1, 0, 3, 9]
    with_prior, strengths = points + (1 - np.eye(5)) / 8, np.ones(5)
    for _ in range(5000):
        strengths = with_prior.sum(1) / (
            (with_prior + with_prior.T) / np.add.outer(strengths, strengths)
        ).sum(1)
    assert fit_elo(points, {3: 0})[0] == pytest.approx(400 * np.log10(strengths / strengths[3]), abs=0.01)


def test_an_update_finds_the_peak_of_the_posterior():
    grid = np.arange(-500, 1500, 0.01)
    log_posterior = -0.5 * ((grid - 50) / 400) ** 2 - 16 * np.log1p(10 ** ((300 - grid) / 400))
    ratings, _ = update_elo(np.array([300.0, 50]), np.diag([0, 400.0**2]), np.array([[0, 0], [16.0, 0]]))
    assert ratings == pytest.approx([300, grid[log_posterior.argmax()]], abs=0.01)


def test_players_whom_no_game_links_are_refused():
    with pytest.raises(et.UsageError, match=r'players \[2\]'):
        fit_elo(np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]]), {0: 0})


@pytest.mark.parametrize('is_decided_by_opening', [False, True])
def test_intervals_cover_the_truth_95_times_in_100(is_decided_by_opening):
    rng, truth, covered = np.random.default_rng(1), np.array([0, 120, 350]), []
    for _ in range(500):
        points = np.zeros((3, 3))
        for i, j in itertools.combinations(range(3), 2):
            luck = rng.random((30, 1 if is_decided_by_opening else 2)) * np.ones(2)
            scores = 1.0 * (luck < 1 / (1 + 10 ** ((truth[j] - truth[i]) / 400)))
            n_games = independent_games(scores, range(30))
            points[i, j], points[j, i] = n_games * scores.mean(), n_games * (1 - scores.mean())
        ratings, covariance = fit_elo(points, {0: 0})
        covered += [abs(ratings[i] - truth[i]) < margin(covariance, i, 0) for i in (1, 2)]
    assert 0.93 < np.mean(covered) < 0.98


def test_a_repeated_round_counts_once():
    assert independent_games(np.tile([1, 0.5], (50, 1)), 'ab' * 25) == 4
