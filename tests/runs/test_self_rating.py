import functools
import json

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.directions import Directions, usual_metric
from episodic_trainer.runs.self_rating import SelfRating
from tests.agents.doubles import constant_network
from tests.collection.nim import Nim, Race

RACE = [0.5, 0.5, 0.7, 0.7, 0.9, 0.9, 0.9, 0.5]


class Scripted:
    """A network, and its trainer, that after epoch i takes 2 with the chance RACE[i]."""

    epoch = 0

    def predictor(self):
        return constant_network([1 - RACE[self.epoch], RACE[self.epoch]])

    def train_epoch(self, network):
        self.epoch += 1
        return {}

    def clone(self):
        return Scripted()

    def get_state(self):
        return {'epoch': self.epoch}

    def set_state(self, state):
        self.epoch = state['epoch']

    add_episode = validate = statistics = lambda self, *_: {}
    n_steps = params = predict = signature = None


def ratings(folder, env_fn, n_epochs, evaluate_every=1, run=None, **options):
    network, agent = Scripted(), et.PolicyAgent(temperature=1.0)
    made = et.Run(
        network,
        network,
        lambda predictor, seed: et.play(env_fn, agent, predictor, seed=seed),
        folder,
        rating=SelfRating(env_fn, agent=agent, random_opening=0, **options),
        n_epochs=n_epochs,
        evaluate_every=evaluate_every,
        progress=False,
        **run or {},
    )
    made.run()
    return [line.get('rating/elo') for line in made.history]


def test_ratings_follow_the_true_strength_up_and_down_with_a_bounded_pool(tmp_path):
    scores = 0.5 + (np.array(RACE[1:]) - RACE[0]) / 2
    logged = ratings(tmp_path, Race, 7, n_games=500, n_selves=3)
    assert logged == pytest.approx(400 * np.log10(scores / (1 - scores)), abs=35)
    state = et.Run(Scripted(), Scripted(), None, tmp_path).folder.checkpoints.read(('hooks',))
    kept = [each['epoch'] for each in state['rating']['selves']]
    assert kept == [4, 5, 7]


def test_more_epochs_later_equal_more_from_the_start_among_three_players(tmp_path):
    whole = ratings(tmp_path / 'whole', Nim, 6, evaluate_every=2)
    assert ratings(tmp_path / 'parts', Nim, 3, evaluate_every=2)[2] is not None
    assert ratings(tmp_path / 'parts', Nim, 6, evaluate_every=2) == whole
    assert [each is None for each in whole] == [False, False, True, False, True, False]


def test_workers_change_no_rating(tmp_path):
    alone = ratings(tmp_path / 'alone', Nim, 3)
    assert ratings(tmp_path / 'ahead', Nim, 3, run={'asynchronous': True}) == alone and len(set(alone)) > 1


def test_what_cannot_be_rated_still_trains(tmp_path):
    with pytest.warns(UserWarning, match='not rated.*is 0 or 1, but it is -1') as caught:
        assert ratings(tmp_path / 'names', functools.partial(Nim, 2, names=(1, -1)), 2) == [None, None]
    assert len(caught) == 1
    assert ratings(tmp_path / 'solo', functools.partial(Nim, 1), 2) == [None, None]


def test_the_rating_has_a_direction_but_picks_no_best_epoch():
    assert Directions().is_sure('rating/elo') and Directions().of('rating/elo') == 'max'
    assert usual_metric(['rating/elo', 'train/loss']) == 'train/loss'


def test_a_config_is_rated_resumes_exactly_and_trains_as_it_would_unrated(command, tmp_path):
    def train(folder, epochs, *bind):
        tiny = [
            'Experiment.episodes_per_epoch=4',
            'Experiment.evaluation_episodes=4',
            'mlp.hidden_sizes=(8,)',
        ]
        tiny += ['SupervisedTrainer.n_steps_per_epoch=20', 'GumbelAgent.n_simulations=4']
        command('train', 'tic_tac_toe', '--output_dir', folder, '--epochs', epochs, bind=[*tiny, *bind])
        lines = map(json.loads, (tmp_path / folder / 'metrics.jsonl').read_text().splitlines())
        return [{name: value for name, value in line.items() if 'time/' not in name} for line in lines]

    whole = train('whole', 3, 'SelfRating.n_games=24')
    train('parts', 2, 'SelfRating.n_games=24')
    assert train('parts', 3, 'SelfRating.n_games=24') == whole
    assert len({line.pop('rating/elo') for line in whole}) > 1
    assert train('off', 3, 'SelfRating.n_games=0') == whole
    page = et.write_report(tmp_path / 'whole').read_text()
    assert 'Elo rating by epoch' in page and 'Rated against earlier networks' in page
