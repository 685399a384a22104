import csv
import json
import pathlib
import shutil

import pytest

import episodic_trainer as et
from episodic_trainer.rankings.results import Setting, SweepResults, Trial, is_sweep
from episodic_trainer.rankings.scores import Scoring, mean_interval
from episodic_trainer.sweeps import tables
from episodic_trainer.sweeps.arguments import check_scoring
from episodic_trainer.sweeps.processes import failure_cause

STORED = pathlib.Path(__file__).with_name('version_1')


@pytest.mark.parametrize(('n', 't'), [(2, 12.7062), (3, 4.3027), (4, 3.1824), (5, 2.7764), (31, 2.0423)])
def test_the_interval_is_that_of_the_t_table(n, t):
    error = ((n + 1) / 12) ** 0.5  # The variance of 0, 1, ..., n − 1 is n (n + 1) / 12.
    middle = (n - 1) / 2
    assert mean_interval(range(n)) == pytest.approx(
        (middle, middle - t * error, middle + t * error), abs=1e-3
    )


def test_scores_use_the_epochs_that_logged_the_metric():
    epochs = [{'epoch': 1, 'm': 9}, {'epoch': 2, 'm': 1}, {'epoch': 3, 'm': 5}, {'epoch': 4}]
    options = [
        (True, 'last'),
        (True, 'mean'),
        (True, 'mean', 2),
        (True, 'best'),
        (True, 'best', 2),
        (False, 'best'),
    ]
    assert [Scoring('m', *each).of(epochs) for each in options] == [5, 5, 3, 9, 5, 1]
    epochs.append({'epoch': 5, 'm': None})
    assert [Scoring('m', True, each).of(epochs) for each in ('last', 'mean', 'best')] == [None, None, 9]


def test_losses_and_times_are_minimized_unless_told_otherwise():
    names = ['eval/return_mean', 'valid/policy/accuracy', 'valid/loss', 'time/epoch', 'epoch']
    assert [check_scoring(name, None, 'last', None).maximize for name in names] == [True] * 2 + [False] * 3
    assert check_scoring('valid/loss', True, 'last', None).maximize


def test_a_folder_of_version_1_opens():
    assert is_sweep(STORED) and not is_sweep(STORED / 'trials')
    results = et.read_sweep(STORED)
    assert (results.metric, results.maximize) == ('score', True)
    assert [(x.label, x.mean, [trial.status for trial in x.trials]) for x in results.settings] == [
        ("text='', height=2", 6.5, ['finished', 'finished']),
        ("text='fail', height=9", 27, ['finished', 'failed']),
        ("text='', height=1", None, ['stopped', 'stopped']),
    ]
    assert (results.best.low, results.best.high) == pytest.approx((6.5 - 6.3531, 6.5 + 6.3531), abs=1e-4)


@pytest.mark.parametrize(
    ('change', 'message'),
    [({'version': 2}, 'format version 2'), ({'entries': [{'id': '..', 'bindings': {}}]}, 'damaged')],
    ids=['newer', 'damaged'],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    (tmp_path / 'sweep.json').write_text(json.dumps(json.loads((STORED / 'sweep.json').read_text()) | change))
    with pytest.raises(et.DataError, match=message):
        et.read_sweep(tmp_path)


def test_a_trial_that_was_running_when_the_sweep_died_is_waiting(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / 'sweep')
    one, other = (trial.folder / 'outcome.json' for trial in et.read_sweep(folder).best.trials)
    one.write_text('{"status": "running"}')
    other.write_text('{"sta')
    results = et.read_sweep(folder)
    assert [trial.status for trial in results.settings[1].trials] == ['waiting', 'waiting']
    assert 'No setting finished all its seeds' in tables.format_table(results)


def test_users_text_stays_text_and_numbers_stay_numbers(tmp_path):
    bindings = {'a.f': '@Adam()', 'a.x': '-0.5', 'a.s': "'é;=1'"}
    trials = [Trial(0, tmp_path, 'finished', -2.5), Trial(1, tmp_path, 'failed', error='=1+1\x1b[2J')]
    results = SweepResults(tmp_path, 'm', True, '', [Setting(bindings, trials, -2.5, None, None, 1)])
    tables.write_csv(results)
    with (tmp_path / 'results.csv').open(encoding='utf-8-sig') as file:
        (row,) = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
    names = ['a.f', 'a.x', 'a.s', 'mean', 'low', 'seed_0', 'seed_1', 'error']
    assert [row[name] for name in names] == ["'@Adam()", -0.5, "'é;=1'", -2.5, '', -2.5, '', "'=1+1\\x1b[2J"]
    assert '\x1b' not in tables.format_table(results)


def test_the_cause_of_a_failure_is_that_of_the_latest_start(tmp_path):
    log = tmp_path / 'log'
    log.write_text('--- Started\nError: old\n--- Started\nepoch 1\nError: new,\n  and its fix\n')
    assert failure_cause(log, 2) == 'new, and its fix'
    log.write_text('--- Started\nError: old\n--- Started\nepoch 1\nbye\n')
    assert failure_cause(log, 3) == 'Exit status 3. bye'
    assert 'memory' in failure_cause(log, -9)
