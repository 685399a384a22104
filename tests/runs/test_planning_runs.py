"""Tiny versions of the planning configs and their benchmarks."""

import importlib
import json

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.files import load_config
from episodic_trainer.runs.experiment import Experiment

TINY = ['Experiment.episodes_per_epoch=4', 'Experiment.evaluation_episodes=4']
SHORT = [*TINY, 'SupervisedTrainer.n_steps_per_epoch=20']


def benchmark(name, capfd, *arguments):
    importlib.import_module(f'benchmarks.{name}').main([*map(str, arguments), '--json'])
    return json.loads(capfd.readouterr().out)


def test_self_play_learns_tic_tac_toe(command, capfd, tmp_path):
    bind = ['Experiment.episodes_per_epoch=64', 'SupervisedTrainer.n_steps_per_epoch=300']
    command('train', 'tic_tac_toe', '--output_dir', tmp_path, '--epochs', 2, bind=bind)
    # As either side by turns, chance averages 0 against itself.
    assert json.loads(command('evaluate', tmp_path, '--json').out)['return_mean'] > 0.5
    lines = benchmark('tic_tac_toe', capfd, tmp_path, '--n_simulations', 0)
    assert lines['first']['won'] > 3 * lines['first']['lost']
    importlib.import_module('benchmarks.simulations').main([str(tmp_path), '--n_simulations', '0', '64'])
    alone, searching = (float(cell.split()[0]) for cell in capfd.readouterr().out.split('|')[-3:-1])
    assert alone != searching and min(alone, searching) > 0.5


def test_the_benchmark_finds_every_line_that_a_weak_player_loses():
    class FirstFree:
        def act(self, situation):
            return situation.info['action_mask'].argmax(), {}

    def count(state):
        if state.is_terminal():
            return np.equal(state.returns()[1], [1, 0, -1]).astype(int)
        actions = state.legal_actions()[: 1 if state.current_player() else None]
        return sum(count(state.child(action)) for action in actions)

    expected = count(pytest.importorskip('pyspiel').load_game('tic_tac_toe').new_initial_state())
    endings = importlib.import_module('benchmarks.tic_tac_toe').count_lines(FirstFree(), None, side=1)
    assert list(endings.values()) == expected.tolist()


def test_connect_four_with_reanalysis_resumes_exactly_and_meets_the_bot(command, capfd, tmp_path):
    bind = [*SHORT, 'Experiment.reanalysis_fn=@Reanalysis', 'Reanalysis.period=4', 'Run.evaluate_every=1']
    bind += ['convnet.n_layers=1', 'convnet.n_filters=2', "KerasNetwork.precision='float32'"]
    bind += ['GumbelAgent.n_simulations=4', 'SupervisedTrainer.prepare=@RewardNormalizer()']
    for folder, epochs in (('whole', 3), ('parts', 2), ('parts', 3)):
        command('train', 'connect_four', '--output_dir', tmp_path / folder, '--epochs', epochs, bind=bind)
    np.testing.assert_equal(*(et.load_network(tmp_path / each).params for each in ('whole', 'parts')))
    rows = [json.loads(line)['replay/rows'] for line in (tmp_path / 'whole/metrics.jsonl').open()]
    assert rows[1] - rows[0] >= rows[0] + 4 * 7  # The first four games again, and four new ones.
    # The mover wins in column 1. The second line is scored falsely, so that this move is a mistake there.
    (tmp_path / 'positions').write_text(
        '121212 9 -1 -1 -1 -1 -1 -1\n\n131313 0 0 1 -1 -1 -1 -1\n' + 2 * '333333171717 1 0 x 0 0 0 1\n'
    )
    result = benchmark('perfect_play', capfd, tmp_path / 'whole', '--positions', tmp_path / 'positions')
    assert (result['mistake_rate'], result['n_positions']) == (0.25, 4)
    pytest.importorskip('pyspiel')
    result = benchmark('connect_four', capfd, tmp_path / 'whole', '--n_games=4', '--opponent_simulations=2')
    assert result['won'] + result['drawn'] + result['lost'] == 4 and result['score'] > 0.5


def test_a_world_model_is_trained_beside_the_agent_and_comes_back_with_it(command, tmp_path):
    run, bind = tmp_path / 'run', [*TINY, 'make_env.max_episode_steps=30']
    command('train', 'world_model', '--output_dir', run, '--epochs', 1, bind=bind)
    assert 8 < json.loads(command('evaluate', run, '--json', '--n_episodes', 2).out)['return_mean'] <= 30
    command('collect', run, '--output', tmp_path / 'played', '--n_episodes', 1)
    (episode,) = et.read_episodes(tmp_path / 'played')
    inputs = {'observation': et.input_observation(episode), 'action': et.input_action(episode)}
    predicted, actual = et.load_network(run, 'model').predict(inputs), et.target_observation_change(episode)
    assert np.abs(predicted['observation_change'] - actual).mean() < 0.2 * np.abs(actual).mean()
    assert set(et.load_network(run, 'agent').signature.output) == {'value', 'policy'}


def test_scoped_bindings_hold_while_episodes_are_added(tmp_path):
    load_config(['world_model'], ['agent/target_lambda_return.discount=0'])
    trainer = Experiment().build_run(tmp_path).trainer['agent']
    trainer.add_episode(et.play('CartPole-v1', et.PUCTAgent(n_simulations=2))[0])
    assert set(trainer.sample().target['value'].ravel()) == {1}


def test_a_convolutional_ensemble_serves_as_a_model():
    class Board(type(et.in_a_row_env())):
        def reset(self, **options):
            return super().reset(**options)[0], {}

        def step(self, action):
            return np.ones((3, 3, 2)), 0.0, True, False, {}

    gin.parse_config(
        """
        Experiment.networks = ('agent', 'model')
        Experiment.agent = @ShootingAgent()
        ShootingAgent.model = @LearnedModel()
        ShootingAgent.horizon = 2
        agent/SupervisedTrainer.target = {'value': @target_value}
        model/SupervisedTrainer.input = {'observation': @input_observation, 'action': @input_action}
        model/SupervisedTrainer.target = @target_ensemble
        target_ensemble.n_members = 2
        model/KerasNetwork.model_fn = @ensemble
        ensemble.member_fn = @convnet
        convnet.n_layers = 1
        convnet.n_filters = 2
        convnet.output_zero_init = True
        convnet.output_activation = {'done': 'sigmoid'}
        """
    )
    heads = {
        'next_observation': et.target_next_observation,
        'reward': et.target_reward,
        'done': et.target_done,
    }
    gin.bind_parameter('target_ensemble.target', lambda episode: {k: f(episode) for k, f in heads.items()})
    experiment = Experiment(env=lambda: Board(3, 3, 3, False, None))
    networks = {name: experiment.build_network(name=name) for name in experiment.networks}
    assert networks['model'].signature.output['next_observation'].shape == (2, 3, 3, 2)
    episode = next(experiment.collect(networks, seed=0))
    assert episode.transition_batch.agent_info['qualities'].tolist() == [[0] * 9]


@pytest.mark.parametrize(
    ('bindings', 'message'),
    [
        (["Experiment.networks=('policy', 'model')"], "one of them 'agent'"),
        (["Experiment.networks='agent'"], 'distinct names'),
        (['Experiment.reanalysis_fn=@Reanalysis', 'SupervisedTrainer.validation_fraction=0.1'], 'held-out'),
    ],
)
def test_mistakes_are_explained(bindings, message, tmp_path):
    load_config(['tic_tac_toe'], bindings)
    with pytest.raises(et.UsageError, match=message):
        Experiment().build_run(tmp_path)


def test_open_spiels_own_search_teaches_the_network():
    pytest.importorskip('pyspiel')
    assert (
        importlib.import_module('examples.open_spiel_mcts').main(['--epochs=2', '--games_per_epoch=30']) > 0.3
    )
