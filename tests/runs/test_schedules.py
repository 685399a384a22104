import gin
import pytest

import episodic_trainer as et
from episodic_trainer.agents.search.tree import tree_search_of
from episodic_trainer.runs.schedules.position import Position, at
from episodic_trainer.runs.schedules.saved import at_saved_position
from tests.runs.scheduled_parts import Pusher, Rungs, climb
from tests.runs.toy_parts import Tally, toy_run, untimed

BASE = """
Experiment.env = @Rungs
Experiment.agent = @Pusher()
Experiment.evaluation_agent = @Pusher()
Experiment.episodes_per_epoch = 2
Experiment.evaluation_episodes = 1
Pusher.force = @from_schedule()
from_schedule.points = {1: 1.0, 9: 9.0}
"""
CURRICULUM = """
Rungs.height = @from_curriculum()
from_curriculum.stages = [1, 3, 20]
from_curriculum.advance_at = [0.9, 2.9]
"""


class Toy(et.Experiment):
    """An experiment whose network and trainer cost nothing."""

    def build_network(self, signature=None, name=''):
        network = Tally()
        network.predictor = lambda: None
        return network

    def _build_trainer(self, name, networks, output_dir):
        return Tally()


def train(folder, n_epochs, **options):
    options = {'progress': False, 'tensorboard': False, 'checkpoint_share': 0} | options
    run = Toy().build_run(folder, n_epochs=n_epochs, **options)
    run.run()
    return run


def column(run, name):
    return [round(line[name], 4) for line in run.history if name in line]


def played(run, read):
    """Returns something of the last step of each episode that the trainer has been given."""
    return [read(episode.transition_batch)[-1].item() for episode in run.trainer.episodes]


@pytest.mark.parametrize(
    ('points', 'options', 'expected'),
    [
        ({4: 0.0, 2: 1}, {}, [1.0, 1.0, 0.5, 0.0, 0.0]),
        ({1: 8, 4: 16}, {}, [8, 11, 13, 16, 16]),
        ({2: 1, 4: 0}, {'stepwise': True}, [1, 1, 1, 0, 0]),
        ({0: 0.0, 4e1: 2.0}, {'by': 'steps'}, [0.0, 0.5, 1.0, 1.5, 2.0]),
        (et.LinearSchedule(1, 0, 4), {}, [0.75, 0.5, 0.25, 0.0, 0.0]),
    ],
)
def test_a_schedules_values(points, options, expected):
    for index, wanted in enumerate(expected):
        with at(Position(index + 1, 10 * index)):
            value = et.from_schedule(points, **options)
        assert (value, type(value)) == (wanted, type(wanted))


def test_an_agent_inside_one_with_state_follows_its_schedules_through_a_resume(tmp_path):
    gin.parse_config(f"""{BASE}
Experiment.agent = @Counting()
Counting.inner = @inner/Pusher()
inner/Pusher.n_repeats = @budget/from_schedule()
budget/from_schedule.points = {{0: 2, 18: 7}}
budget/from_schedule.by = 'steps'
Experiment.evaluation_agent = @judge/Pusher()
judge/from_schedule.points = {{1: 10.0, 5: 50.0}}
Run.evaluate_every = 3
""")
    whole = train(tmp_path / 'whole', 5)
    assert (
        played(whole, lambda steps: steps.action)[::2] == column(whole, 'schedule/force') == [1, 2, 3, 4, 5]
    )
    repeats = played(whole, lambda steps: steps.agent_info['n_repeats'])
    assert repeats[::2] == column(whole, 'schedule/budget') == [2, 4, 5, 7, 7]
    assert played(whole, lambda steps: steps.agent_info['n_moves']) == list(range(3, 31, 3))
    assert (column(whole, 'eval/return_mean'), column(whole, 'schedule/force_2')) == ([10, 30, 50], [10, 30])

    train(tmp_path / 'resumed', 2)
    resumed = train(tmp_path / 'resumed', 5)
    assert untimed(resumed.history) == untimed(whole.history)
    assert played(resumed, lambda steps: steps.agent_info['n_moves']) == list(range(15, 31, 3))

    with at_saved_position(tmp_path / 'resumed'):
        reopened = Toy(env=lambda: Rungs(et.from_schedule({1: 1, 9: 9})))
    assert (reopened.evaluation_agent.force, reopened.make_env().height) == (50, 5)
    gin.parse_config('from_schedule.points = {1: 0.5}')
    assert column(train(tmp_path / 'resumed', 6), 'collect/return_mean') == [1, 2, 3, 4, 5, 0.5]


def test_a_curriculum_advances_on_its_stage_and_is_evaluated_on_the_last(tmp_path):
    gin.parse_config(f'{BASE}{CURRICULUM}Run.evaluate_every = 2')
    whole = train(tmp_path / 'whole', 8)
    assert played(whole, lambda steps: steps.observation)[::2] == [1, 1, 3, 3, 3, 3, 20, 20]
    assert column(whole, 'curriculum/stage') == [1, 1, 2, 2, 2, 2, 3, 3]
    assert column(whole, 'stage/return_mean') == [0, 1, 1, 3, -12]
    assert column(whole, 'eval/return_mean') == [-19, -18, -16, -14, -12]
    assert Toy().make_env().height == 20
    for n_epochs in (2, 5, 8):
        resumed = train(tmp_path / 'resumed', n_epochs)
    assert untimed(resumed.history) == untimed(whole.history)
    assert untimed(train(tmp_path / 'workers', 8, workers=1).history) == untimed(whole.history)


def test_an_easy_stage_is_not_the_best_and_a_plateau_is_one_of_the_present_stage(tmp_path):
    def evaluate(n_epochs, seed):
        """The last stage stands still until epoch 75, while the first improves."""
        is_last = et.from_curriculum([False, True], metric='stage/gap', advance_at=30)
        return {'gap': (100 if n_epochs < 75 else 90) if is_last else 100 - n_epochs}

    options = {'evaluate_fn': evaluate, 'directions': {'eval/gap': 'min'}}
    run = toy_run(tmp_path / 'open', n_epochs=None, best_metric='eval/gap', **options)
    run.run()
    assert (column(run, 'curriculum/stage').index(2), run.ending, run.epoch) == (70, 'no improvement', 87)

    for n_epochs in (4, 6):  # The returns are 0, 1, 1, -5, -4 and -3.
        run = toy_run(tmp_path / 'best', climb, n_epochs=n_epochs)
        run.run()
        assert run.folder.checkpoints.read(best=True)['epoch'] == n_epochs


def test_asynchronous_workers_have_each_epochs_values_and_the_stage_before(tmp_path):
    run = toy_run(tmp_path, climb, n_epochs=6, asynchronous=True)
    run.run()
    assert played(run, lambda steps: steps.action) == column(run, 'schedule/force') == [1, 2, 3, 4, 5, 6]
    assert played(run, lambda steps: steps.observation) == [1, 1, 1, 2, 2, 9]
    assert column(run, 'curriculum/stage') == [1, 1, 2, 2, 3, 3]


def test_a_scheduled_search_is_still_known_as_one_and_a_given_agent_is_left_alone():
    agent = et.scheduled_agent(lambda: et.GumbelAgent(n_simulations=et.from_schedule({1: 4, 4: 9})))
    with at(Position(epoch=2)):
        assert tree_search_of(agent)._n_simulations == 6
    assert agent.for_play()._n_simulations == 6
    gin.parse_config(BASE)
    assert et.Experiment(agent=(given := Pusher(7))).agent is given


@pytest.mark.parametrize(
    ('binding', 'message'),
    [
        ('from_schedule.points = {1: 1.0, 50: 200.0}', 'At epoch 50 of the schedule: Too strong'),
        ('from_schedule.points = {1: 1, 50: 0}', 'write 1.0 in place of 1'),
        ('from_schedule.points = [1, 2]', 'values by count'),
        ("from_schedule.by = 'step'", "Did you mean 'steps'"),
        ('Rungs.width = @from_curriculum()', r'At stage 1 .* observation space is .*\(1,\).* for .*\(20,\)'),
        ('from_curriculum.advance_at = [1]', 'a list of 2'),
        ("from_curriculum.metric = 'eval/return_mean'", 'are of the last stage'),
        ('Experiment.reanalysis_fn = @Reanalysis', 'Reanalysis plays old episodes again'),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, binding, message):
    gin.parse_config(BASE + CURRICULUM + binding)
    with pytest.raises(et.UsageError, match=message):
        train(tmp_path / 'run', 1)
    assert not (tmp_path / 'run').exists()


def test_a_value_that_would_never_change_is_pointed_out(tmp_path):
    with pytest.raises(et.UsageError, match='outside a run'):
        et.PolicyAgent(epsilon=et.from_schedule({1: 1.0, 5: 0.0}))
    gin.parse_config(f'{BASE}Experiment.n_envs = @n/from_schedule()\nn/from_schedule.points = {{1: 2, 9: 8}}')
    with pytest.warns(UserWarning, match=r'cannot change Experiment\.n_envs, which'):
        train(tmp_path, 1)


def test_reanalysis_searches_with_the_present_values(tmp_path):
    agent = et.scheduled_agent(lambda: Pusher(n_repeats=et.from_schedule({1: 1, 9: 9})))
    reanalysis = et.Reanalysis(Rungs, agent, None, period=1)
    run = toy_run(tmp_path, lambda _, seed: et.play(Rungs, agent, seed=seed), n_epochs=3)
    run.trainer.add_episode = lambda episode: run.trainer.episodes.extend(reanalysis(episode))
    run.run()
    assert played(run, lambda steps: steps.agent_info['n_repeats']) == [1, 2, 2, 3, 3]
