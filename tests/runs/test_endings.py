import types

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.monitor import Monitor
from episodic_trainer.runs.plateau import is_plateau
from tests.runs.toy_parts import toy_run, untimed


@pytest.fixture
def clock(monkeypatch):
    """The deadline's time, which passes only when a test says so."""
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr('episodic_trainer.runs.deadline.time', clock)
    return clock


def slow_run(folder, clock, **options):
    """An epoch takes 7 s, and the very first 20 s. An evaluation takes 3 s."""

    def collect(n_epochs, seed):
        clock.now += 7 if n_epochs else 20
        return []

    def evaluate(n_epochs, seed):
        clock.now += 3
        return {'return_mean': n_epochs}

    return toy_run(folder, collect, evaluate_fn=evaluate, evaluate_every=4, **{'n_epochs': None} | options)


def test_a_run_ends_by_its_time_and_the_next_start_has_as_long_again(tmp_path, clock):
    run = slow_run(tmp_path / 'timed', clock, minutes=1)
    assert run.ending is None
    # 23, 30, 37, 47 and 54 s. Another epoch would end its evaluation at 64 s.
    assert run.run()['eval/return_mean'] == 5
    assert (run.ending, clock.now, run.folder.checkpoints.read()['epoch']) == ('time', 1057, 5)

    run = slow_run(tmp_path / 'timed', clock, minutes=1)
    run.run()
    assert (run.ending, run.epoch, clock.now) == ('time', 12, 1057 + 55)
    whole = slow_run(tmp_path / 'whole', clock, n_epochs=12, minutes=60)
    whole.run()
    assert (whole.ending, untimed(whole.history)) == ('epochs', untimed(run.history))


def test_the_time_may_count_from_earlier_and_one_epoch_always_runs(tmp_path, clock):
    for epoch in (1, 2):
        run = slow_run(tmp_path, clock, minutes=1)
        assert run.run(started=clock.now - 100)['eval/return_mean'] == run.epoch == epoch


@pytest.mark.parametrize('minutes', [-1, '2', float('nan')])
def test_bad_minutes_are_refused(tmp_path, minutes):
    with pytest.raises(et.UsageError, match='minutes'):
        toy_run(tmp_path, minutes=minutes)


def stop_of(scores, error=0.0):
    return next((n for n in range(len(scores)) if is_plateau(scores[:n], [error] * n)), None)


@pytest.mark.parametrize(('scale', 'offset'), [(1, 0), (1e-6, 0), (1e4, -1e9)])
def test_a_plateau_ends_a_noisy_rise_of_any_scale_about_as_long_again_after_it(scale, offset):
    rise = np.minimum(np.arange(200) / 30, 1)
    curves = rise + np.random.default_rng(0).normal(0, 0.05, (15, 200))
    stops = [stop_of(scale * scores + offset, scale * 0.05) for scores in curves]
    assert min(stops) >= 45 and 55 <= np.median(stops) <= 65
    assert max(stops) <= 120  # A lucky stretch can buy more time.


def test_what_is_a_plateau_and_what_is_not():
    steps = np.arange(300.0)
    assert stop_of(np.full(300, -200.0)) == 60
    assert stop_of(np.where(steps < 50, -200, -100)) == 101
    assert stop_of(np.where(steps < 2, 20, 500)) == 15
    assert stop_of(steps + np.random.default_rng(0).normal(0, 3, 300), 3) is None
    assert stop_of(np.r_[-10000, np.minimum(5 * steps - 200, 0)]) > 50  # One awful start hides no gain.
    assert stop_of(-np.exp(-steps / 5)) < 60


def test_an_open_ended_run_stops_on_a_plateau_and_says_so_until_it_is_given_more(tmp_path, capsys, clock):
    def run(**options):
        options = {'n_epochs': None, 'evaluate_every': 2, 'best_metric': '-eval/gap'} | options
        run = toy_run(tmp_path, evaluate_fn=lambda n_epochs, seed: {'gap': max(4 - n_epochs, 0)}, **options)
        run.run()
        return run.ending, run.epoch

    assert run(n_epochs=7) == ('epochs', 7)
    assert run(progress=True) == ('no improvement', 28)  # 12 evaluations after the best.
    assert capsys.readouterr().out.startswith('epoch 8  loss 1\n')
    assert run(progress=True) == ('no improvement', 28)
    assert 'after epoch 28, as it no longer improved' in capsys.readouterr().out
    assert run(n_epochs=34) == ('epochs', 34)
    assert run(minutes=0) == ('time', 35)


def test_a_rated_run_goes_by_its_rating_and_a_lead_must_exceed_the_standard_error():
    def has_stalled(lines, best_metric=None):
        monitor = Monitor(None, best_metric, None, ())
        monitor.offer(lines[0])
        return monitor.has_stalled(lines)

    lines = [{'eval/return_mean': 0.0, 'rating/elo': 10.0 * n} for n in range(70)]
    assert (has_stalled(lines), has_stalled(lines, 'eval/return_mean')) == (False, True)
    assert has_stalled(lines, 'eval/misspelt_return')
    lines = [{'eval/return_mean': n / 70, 'eval/return_std': 20.0} for n in range(70)]
    assert has_stalled([line | {'eval/n_episodes': 25} for line in lines])
    assert not has_stalled([line | {'eval/n_episodes': 2500} for line in lines])


def test_an_open_ended_run_that_was_stopped_needs_epochs_to_go_on(tmp_path):
    def run(n_epochs):
        run = toy_run(tmp_path, n_epochs=n_epochs, callbacks=[lambda run, _: run.epoch < 3 and run.stop()])
        run.run()
        return run.ending, run.epoch

    assert [run(n) for n in (5, None, None, 4)] == [
        ('stopped', 1),
        ('stopped', 2),
        ('stopped', 2),
        ('epochs', 4),
    ]
