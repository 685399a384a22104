import json
import pathlib

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.findings.diagnosis import diagnosis
from episodic_trainer.findings.facts import Facts
from episodic_trainer.runs.vitals.record import Discounts, Observed, SearchTrial, Unreachable


def lines_of(**columns):
    """Takes `eval__return_mean=[...]` for 'eval/return_mean'. A number stands for every epoch."""
    table = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    names = [name.replace('__', '/') for name in columns]
    rows = np.transpose(table).tolist()
    return [{'epoch': epoch, **dict(zip(names, row, strict=True))} for epoch, row in enumerate(rows, 1)]


def evaluations(means, std, n=20, **others):
    return lines_of(eval__return_mean=means, eval__return_std=std, eval__n_episodes=n, **others)


def kinds(lines, **facts):
    return [each['kind'] for each in diagnosis(Facts(lines, **facts))['findings']]


@pytest.mark.parametrize('scale', [1e-4, 1, 1e5])
@pytest.mark.parametrize(
    ('means', 'std', 'is_collapse'),
    [
        ([-500, -300, -146, -150, -400, -480, -485], 40, True),
        ([-500, -300, -146, -300, -485], 40, True),
        ([-2000, -200, -200, -100, 8, 8, 8, -200, -200, -200], 3, True),
        ([500, 500, 20, 9, 9], 1, True),
        ([1000, 1005, 1010, 1010, 1001, 1000, 1000], 0.5, True),
        ([10, 500, 9, 9, 9, 480], 20, False),
        ([10, 300, 500, 500, 450, 440, 430], 5, False),
        ([10, 150, 90], 10, False),
        ([500, 500, 500, 499, 499, 499], 0, False),
        ([-1200, -1400, -1500, -1450], 100, False),
        ([-200] * 6, 0, False),
    ],
)
def test_a_collapse_is_found_at_any_scale(means, std, is_collapse, scale):
    assert kinds(evaluations(np.multiply(means, scale), std * scale)) == ['collapse'] * is_collapse


@pytest.mark.parametrize('n_epochs', [4, 12, 100])
@pytest.mark.parametrize('outcomes', [(0, 1), (-1, 1)])
def test_noise_is_no_collapse_but_a_fall_in_it_is(n_epochs, outcomes):
    rng = np.random.default_rng(0)

    def share_found(chances):
        returns = np.take(outcomes, rng.random((40, len(chances), 20)) < chances[:, None])
        return np.mean([bool(kinds(evaluations(each.mean(1), each.std(1)))) for each in returns])

    for chances in (0.05, 0.45, 0.9, np.linspace(0, 0.7, n_epochs)):
        assert share_found(np.broadcast_to(chances, n_epochs)) == 0
    assert share_found(np.r_[0, [0.8] * n_epochs, [0.02] * 3]) > 0.9


def test_a_fall_is_no_collapse_where_the_task_or_the_opponent_changed():
    means = [0, 0.9, 1, 1, 0.1, 0.1, 0.1]
    assert kinds(evaluations(means, 0.1, curriculum__stage=[1, 1, 1, 1, 2, 2, 2])) == []
    assert kinds(evaluations(means, 0.1, curriculum__stage=2)) == ['collapse']
    game = Observed(is_game=True)
    assert kinds(evaluations(means, 0.1), observed=game) == []
    against = 'Experiment.opponent = @RandomAgent()'
    assert kinds(evaluations(means, 0.1), observed=game, config=against) == ['collapse']
    assert kinds(lines_of(rating__elo=[0, 200, 400, 600, 610, 620, 630, 90, 80, 70])) == ['collapse']


def test_an_own_metric_collapses_in_its_own_direction():
    errors = [9, 5, 1, 1, 1, 1, 8, 8, 8]
    assert kinds(lines_of(eval__error=errors)) == ['collapse']
    assert kinds(lines_of(eval__error=[9, 9, 9, 9, 5, 1, 1, 1])) == []


@pytest.mark.parametrize(
    ('lowest', 'highest', 'ended', 'others', 'is_found'),
    [
        (0, 0, 1, {}, True),
        (-1, -1, 0, {}, True),
        (-10, -1, 0, {'collect__solved_rate': 0}, True),
        (-100, -1, 0, {'eval__return_mean': -200, 'eval__length_mean': 200}, True),
        (-100, -1, 0, {'eval__return_mean': -260, 'eval__length_mean': 200}, False),
        (0, [0, 1, 0], 1, {}, False),
        (0, 0, 1, {'eval__return_max': [0, 0, 1]}, False),
        (0, 0, 1, {'collect__solved_rate': 1}, False),
        (0, 0, 1, {'replay__episodes': [108, 116, 124]}, False),
        (-1, -1, [0, 0.125, 0], {}, False),
        (1, 1, 1, {}, False),
        (1, 1, 0, {}, False),
        (-16, [-0.01, -0.02, -0.001], 0, {'collect__solved_rate': 0}, False),
    ],
)
def test_rewards_that_were_never_seen(lowest, highest, ended, others, is_found):
    rewards = {'collect__reward_min': lowest, 'collect__reward_max': highest}
    lines = lines_of(
        collect__episodes=[8] * 3, collect__steps=1600, collect__terminated_rate=ended, **rewards, **others
    )
    assert kinds(lines) == ['no_reward'] * is_found


def test_rewards_from_before_they_were_logged_may_have_been_seen():
    lines = lines_of(
        collect__episodes=[8, 8], collect__steps=80, collect__reward_min=0, collect__reward_max=0
    )
    assert kinds(lines) == ['no_reward']
    assert kinds([{'epoch': 1, 'collect/episodes': 8}, lines[1]]) == []


@pytest.mark.parametrize(
    ('policy', 'value', 'others', 'is_found'),
    [
        ([0.0, -0.01], 0.9, {}, True),
        ([0.5, -0.2], 0.9, {}, True),
        ([0.0, 0.3], -0.5, {}, False),
        ([0.0, -0.01], 0.1, {'collect__episodes': 8}, False),
        ([0.0, -0.01], [0.06, 0.0], {'collect__episodes': 8}, False),
        ([0.0, -0.01], 0.0, {'collect__episodes': 8}, True),
        ([0.0, -0.01], 0.9, {'replay__validation_rows': 10}, False),
        ([-0.9, -0.4], 0.9, {'train__policy__explained_variance': [-0.9, -0.4]}, False),
    ],
)
def test_validation_no_better_than_the_mean(policy, value, others, is_found):
    lines = lines_of(
        valid__policy__explained_variance=policy, valid__value__explained_variance=value, **others
    )
    assert kinds(lines) == ['no_better_than_mean'] * is_found


def test_gradients_explode_only_if_they_keep_rising():
    assert kinds(lines_of(train__gradient_norm=[0.5, 30, 2e3, 1e6])) == ['exploding_gradients']
    assert kinds(lines_of(train__gradient_norm=[0, 1e-6, 1e-4, 0.5])) == []
    assert kinds(lines_of(train__gradient_norm=[0.5, 1e3, 1e4, 9e3])) == []


def test_a_head_at_its_bound_is_not_also_called_dead():
    assert kinds([{'epoch': 1}], observed=Observed(constant=[''])) == ['constant_outputs']
    bounded = Unreachable('', 'value', 'tanh', -1, 1, 1, 90, 0.9)
    assert kinds([{'epoch': 1}], observed=Observed(constant=[''], unreachable=[bounded])) == ['head_range']


def test_the_search_is_judged_by_paired_differences():
    def judged(with_search, alone):
        return diagnosis(Facts([{'epoch': 3}], trial=SearchTrial(3, 'PUCTAgent', with_search, alone)))[
            'search'
        ]

    search = judged([11, 102, 1003], [10, 100, 1000])
    margin = 4.3027 / 3**0.5  # Student's t for 2 degrees of freedom, from a table.
    assert (search['low'], search['gain'], search['high']) == pytest.approx(
        (2 - margin, 2, 2 + margin), abs=1e-3
    )
    assert search['verdict'] == 'unclear'
    assert judged([12, 102, 1003], [10, 100, 1000])['verdict'] == 'helps'
    game = judged([0] * 9 + [0.5], [])
    assert (game['verdict'], game['with_search'], game['alone']) == ('hurts', 0.05, 0.95)


@pytest.fixture
def run_dir(tmp_path):
    lines = evaluations([-500, -146, -150, -480, -485, -485], 30, train__gradient_norm=1.0)
    (tmp_path / 'metrics.jsonl').write_text('\n'.join(map(json.dumps, lines)))
    (tmp_path / 'config.gin').write_text('import a_module_that_must_not_be_imported\n')
    return tmp_path


def test_the_command_and_the_report_name_the_same_findings(run_dir, command):
    Observed(discounts=[Discounts('<b>Mine', 0.9, 'value', 'target_return', 0.99)]).write(run_dir)
    result = json.loads(command('diagnose', run_dir, '--json').out)
    assert result == et.diagnose(run_dir) == {'version': 1, **et.report_facts(run_dir)['diagnosis']}
    assert [each['kind'] for each in result['findings']] == ['unequal_discounts', 'collapse']
    printed, page = ' '.join(command('diagnose', run_dir).out.split()), et.write_report(run_dir).read_text()
    for words in ('unequal discounts', 'Mine.discount = 0.99', 'reached -146 at epoch 2, and was -485'):
        assert words in printed and words in page
    assert '<b>Mine' not in page
    assert page.index('id="diagnosis"') < page.index('id="results"') < page.index('id="vital-signs"')


def test_a_missing_or_damaged_record_leaves_what_the_metrics_tell(run_dir):
    result = et.diagnose(run_dir)
    assert 'not known' in result['not_known'] and result['search'] is None and len(result['findings']) == 1
    Observed(discounts=[Discounts('Mine', 'high', 'value', 'target_return', 0.99)]).write(run_dir)
    with pytest.warns(UserWarning, match='vitals.json is damaged'):
        assert et.diagnose(run_dir) == result


def test_mistakes_are_named(run_dir, command):
    assert 'does not exist' in command('diagnose', run_dir / 'missing', status=2).err
    assert '--play must be' in command('diagnose', run_dir, '--play', 1, status=2).err
    assert 'Add --play' in command('diagnose', run_dir, bind=['PUCTAgent.discount = 1'], status=2).err


def test_records_of_version_1_keep_opening():
    folder = pathlib.Path(__file__).parent / 'fixtures/version_1'
    observed, trial = Observed.read(folder), SearchTrial.read(folder)
    assert observed.discounts == [Discounts('GumbelAgent', 1.0, 'value', 'target_lambda_return', 1.0)]
    assert (observed.is_game, trial.epoch, trial.with_search[:4], trial.alone) == (
        True,
        131,
        [1, 1, 1, 0],
        [],
    )
