import concurrent.futures
import json
import os
import pathlib
import signal

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.bindings import Config
from episodic_trainer.sweeps.processes import count_cores
from tests.sweeps.helpers import is_gone, starts, wait_for_epochs, wait_until, write_toy_sweep


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('episodic_trainer.sweeps.scheduler._POLL_SECONDS', 0.03)


def sweep(*lines, **options):
    config = write_toy_sweep(pathlib.Path('project'), *lines)
    return et.Sweep.from_config(config, **{'output_dir': 'out', 'workers': 2} | options).run()


def means(results):
    return [(each.label, each.mean) for each in results.settings]


def test_a_restart_runs_only_what_is_new_however_it_is_spelt():
    first = sweep("Sweep.grid = {'toy.x': [1, 3], 'toy.function': [[@mlp, {'a': 1, 'b': 2}]]}")
    assert [each.mean for each in first.settings] == [3, -1]
    before = starts('out')
    assert {threads for each in before.values() for _, threads in each} == {max(1, count_cores() // 2)}

    wider = sweep(
        "Sweep.grid = {'toy_module.toy.function': [(@episodic_trainer.mlp, {'b': 2, 'a': 1})],",
        "              ('toy.height', 'toy.x'): [(1, 3.0), (5, 3), (1, 1e0)]}",
    )
    assert [each.mean for each in wider.settings] == [15, 3, -1]
    after = starts('out')
    assert len(after) == 3
    assert all(after[folder] == before[folder] for folder in before)


def test_more_seeds_and_epochs_carry_on_but_another_base_is_refused():
    assert means(sweep()) == [('base', 3)]
    assert means(sweep('Sweep.seeds = 2', 'Run.n_epochs = 5')) == [('base', 5.5)]
    manifest = pathlib.Path('out/sweep.json').read_text()
    for lines, message in [
        (['Run.n_epochs = 5', 'toy.height = 2'], 'another base config: toy.height is 2, not 1'),
        (['Run.n_epochs = 4'], 'trials of 5 epochs'),
        (['Run.n_epochs = 5', "Sweep.metric = 'scor'"], "Did you mean 'score'"),
    ]:
        with pytest.raises(et.UsageError, match=message):
            sweep(*lines)
    assert pathlib.Path('out/sweep.json').read_text() == manifest
    assert sorted(map(len, starts('out').values())) == [1, 2]

    rescored = sweep('Sweep.seeds = 2', 'Run.n_epochs = 5', "Sweep.score = 'mean'", 'Sweep.window = 2')
    assert means(rescored) == [('base', 5)]
    assert sorted(map(len, starts('out').values())) == [1, 2]


def test_minutes_are_each_trials_total_and_may_only_be_raised():
    for minutes in (2, 5, 5):
        assert means(sweep('Run.n_epochs = None', f'Run.minutes = {minutes}')) == [('base', minutes)]
    assert list(map(len, starts('out').values())) == [2]
    with pytest.raises(et.UsageError, match='minutes is 4, not 5'):
        sweep('Run.n_epochs = None', 'Run.minutes = 4')


def test_a_sweep_follows_the_direction_of_its_runs_and_then_keeps_its_own():
    lines = ["Sweep.grid = {'toy.height': [1, 2]}", "Run.directions = {'score': 'min'}"]
    assert means(sweep(*lines)) == [('height=1', 3), ('height=2', 6)]
    assert sweep(*lines, maximize=True).best.mean == 6
    with pytest.warns(UserWarning, match='goes on so.*Sweep.maximize = False'):
        assert sweep(*lines).best.mean == 6
    assert sweep(*lines, metric='-score').best.mean == 3
    assert et.report_facts('out')['maximize'] is False
    with pytest.raises(et.UsageError, match='Drop one'):
        sweep(*lines, metric='-score', maximize=True)


def test_a_failure_is_shown_with_its_cause_and_does_not_win(capsys):
    results = sweep(
        'Sweep.seeds = 2', "Sweep.grid = {('toy.text', 'h'): [('fail', 9), ('', 2)]}", 'toy.height = %h'
    )
    assert means(results) == [("text='', h=2", 6.5), ("text='fail', h=9", 27)]
    assert results.settings[1].trials[1].error.startswith('RuntimeError: =the toy broke')
    printed = capsys.readouterr().out
    assert 'Rank 1 is not a sure winner. It is behind 1 setting with seeds missing.' in printed
    assert 'Rank 2 failed on seed 1: RuntimeError: =the toy broke' in printed
    assert Config.parse(pathlib.Path('out/best.gin').read_text()).values['h'] == 2
    assert pathlib.Path('out/report.html').is_file()


@pytest.mark.filterwarnings("ignore:'scores' has no known direction")
def test_without_the_check_a_misspelt_metric_ends_the_sweep_at_its_first_trial():
    with pytest.raises(et.UsageError, match="no metric 'scores'. Did you mean 'score'"):
        sweep("Sweep.metric = 'scores'", 'Sweep.seeds = 9', workers=1)
    assert len(starts('out')) == 1


def test_a_trial_that_is_killed_from_outside_resumes():
    pathlib.Path('hold').touch()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(sweep)
        try:
            wait_for_epochs('out', 1)
            assert et.read_sweep('out').settings[0].trials[0].status == 'running'
            ((pid, _),) = next(iter(starts('out').values()))
            os.kill(pid, signal.SIGKILL)
        finally:
            os.remove('hold')
        assert means(running.result()) == [('base', 3)]


def test_python_gives_references_as_text_or_functions_and_gins_own_bindings_hold():
    write_toy_sweep(pathlib.Path('project'))
    gin.bind_parameter('Run.n_epochs', 2)
    grid = {('toy.function', 'toy.x'): [(et.convnet, np.int64(2)), ('@a/Adam()', np.float64(3))]}
    results = et.Sweep('project/base.gin', grid, seeds=[7], metric='score', check_seconds=0).run()
    assert means(results) == [('function=@a/Adam(), x=3.0', 9), ('function=@convnet, x=2', 8)]
    assert results.path == pathlib.Path('runs/sweeps/base')

    gin.bind_parameter('Run.evaluate_every', 2)
    assert et.Sweep('project/base.gin', seeds=1, metric='score', check_seconds=0).run().path.name == 'base-2'


def test_a_grid_bound_in_gin_keeps_its_references():
    write_toy_sweep(pathlib.Path('project'))
    gin.parse_config("agents = [@a/PolicyAgent()]\nSweep.grid = {'Experiment.agent': %agents}")
    results = et.Sweep('project/base.gin', seeds=1, metric='score', check_seconds=0).run()
    assert results.best.bindings == {'Experiment.agent': '@a/PolicyAgent()'}


def test_early_stopping_drops_a_setting_with_all_its_seeds_and_remembers_that():
    pytest.importorskip('optuna')
    lines = ["Sweep.grid = {'toy.height': [2, 1, 3]}", 'Sweep.early_stopping = True', 'Sweep.n_startup = 1']
    for _ in range(2):
        results = sweep(*lines, 'Sweep.seeds = 2', workers=1)
        assert means(results) == [('height=3', 9.5), ('height=2', 6.5), ('height=1', None)]
        stopped = [(each.status, each.score) for each in results.settings[2].trials]
        assert stopped == [('stopped', 2), ('stopped', None)]
        assert list(map(len, starts('out').values())) == [1] * 5


def test_a_search_in_two_parts_tries_what_an_unbroken_one_does():
    pytest.importorskip('optuna')
    lines = ["Sweep.grid = {'toy.x': {'low': 0.0, 'high': 9}}", "Sweep.search = 'tpe'", 'Sweep.n_startup = 2']
    sweep(*lines, n_settings=2, workers=1)
    resumed = sweep(*lines, n_settings=3, workers=1)
    assert list(map(len, starts('out').values())) == [1] * 3
    assert means(resumed) == means(sweep(*lines, n_settings=3, workers=1, output_dir='unbroken'))
    for each in resumed.settings:
        assert each.mean == pytest.approx(3 - (float(each.bindings['toy.x']) - 3) ** 2)


@pytest.mark.xdist_group('ray')
def test_on_ray_the_trial_of_a_lost_node_is_run_again(ray_cluster):
    pathlib.Path('hold').touch()
    nodes = [ray_cluster.add_node(resources={'trials': 1})]
    options = {'ray_address': ray_cluster.address, 'ray_resources': {'trials': 1}, 'workers': None}
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(sweep, "Sweep.grid = {'toy.height': [1, 2]}", **options)
        try:
            wait_for_epochs('out', 1)
            ((pid, _),) = next(iter(starts('out').values()))
            ray_cluster.remove_node(nodes[0])
            wait_until(lambda: is_gone(pid))
            os.remove('hold')
            nodes.append(ray_cluster.add_node(resources={'trials': 1}))
            results = running.result()
        finally:
            pathlib.Path('hold').unlink(missing_ok=True)
            for node in nodes:
                ray_cluster.remove_node(node)
    assert means(results) == [('height=2', 6), ('height=1', 3)]
    lost = results.settings[1].trials[0].folder
    assert len(starts('out')[lost]) == 2
    assert [json.loads(line)['epoch'] for line in (lost / 'metrics.jsonl').read_text().splitlines()] == [
        1,
        2,
        3,
    ]


def test_a_sweep_that_took_all_of_its_programs_bindings_resumes_and_a_new_one_takes_none(monkeypatch):
    def run():
        return et.Sweep('project/base.gin', seeds=1, metric='score', check_seconds=0).run().path

    write_toy_sweep(pathlib.Path('project'))
    pathlib.Path('sweep_host.py').write_text('import gin\n@gin.configurable\ndef login(password): pass')
    monkeypatch.syspath_prepend(os.getcwd())
    gin.parse_config("import sweep_host\nsecret = 'marker'\nlogin.password = %secret")
    with monkeypatch.context() as version_0_1:
        version_0_1.setattr('episodic_trainer.sweeps.sweep.mentioned_names', lambda *_: {'login'})
        path = run()
    assert 'marker' in (path / 'sweep.json').read_text()
    before = starts(path)
    assert (run(), starts(path)) == (path, before)
    gin.bind_parameter('Run.evaluate_every', 2)
    assert 'marker' not in (run() / 'sweep.json').read_text()
