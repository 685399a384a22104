import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import active_config
from tests.runs.test_run import collect, parts


@gin.configurable
def host_database(address=None, retry=None):
    pass


@gin.configurable
def late_helper(factor=1):
    return factor


@gin.configurable
class EarlyObject:
    def __init__(self, size=0):
        self.size = size


def test_a_runs_files_hold_what_it_uses_and_nothing_of_the_hosts(tmp_path, recwarn):
    def run(n_epochs, factor):
        gin.clear_config()
        gin.parse_config(f"import {__name__}\nsecret = 'marker'\nhost_database.address = %secret")
        gin.parse_config(f'late_helper.factor = {factor}\nEarlyObject.size = 3')
        gin.bind_parameter('host_database.retry', abs)
        host_database()
        early = EarlyObject()

        def collect_fn(predictor, seed):
            return collect(predictor, seed + late_helper() + early.size)

        callbacks = [lambda run, metrics: host_database()]
        et.Run(*parts(), collect_fn, tmp_path, n_epochs=n_epochs, callbacks=callbacks).run()

    run(1, 2)
    run(2, 2)
    et.write_report(tmp_path)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob('*')):
        assert b'marker' not in file.read_bytes().replace(b'<marker', b'')
        assert b'host_database' not in file.read_bytes()
    assert 'EarlyObject.size = 3\nlate_helper.factor = 2' in (tmp_path / 'config.gin').read_text()
    assert not [each for each in recwarn if each.category is UserWarning]
    with pytest.raises(et.UsageError, match='late_helper.factor is 5, not 2'):
        run(3, 5)


def test_what_a_config_binds_or_refers_to_is_the_runs():
    gin.parse_config('late_helper.factor = 2\nhost_database.retry = 1\nEarlyObject.size = 3')
    et.load_config((), ["host_database.address = 'mine'", 'mlp.dropout = @late_helper()'])
    assert set(active_config().plain_values()) == {
        'host_database.address',
        'mlp.dropout',
        'late_helper.factor',
    }
    assert 'EarlyObject.size' in active_config({__name__}).plain_values()


def test_a_sweep_passes_on_only_the_programs_bindings_that_its_configs_name():
    gin.parse_config('late_helper.factor = 2\nhost_database.address = 1\nmlp.dropout = 0.1')
    gin.bind_parameter('host_database.retry', abs)
    sweep = et.Sweep(base='cartpole', bindings=['mlp.layer_norm = @late_helper()'])
    assert set(sweep._ambient.plain_values()) == {'late_helper.factor', 'mlp.dropout'}


def test_a_second_config_says_what_it_inherits_or_drops_it(tmp_path, recwarn):
    et.load_config(['q_learning'])
    alone = active_config()
    gin.clear_config()
    et.load_config(['cartpole'])
    et.load_config((), ['mlp.dropout = 0.1'])
    assert not recwarn
    with pytest.warns(UserWarning, match=r'q_learning inherits \d+ bindings from cartpole'):
        et.load_config(['q_learning'])
    assert gin.query_parameter('mlp.dropout') == 0.1
    with pytest.raises(et.UsageError, match='from cartpole.*inherit=False'):
        et.Experiment().build_run(tmp_path)
    gin.bind_parameter('host_database.retry', 4)
    et.load_config(['q_learning'], inherit=False)
    assert (active_config(), gin.query_parameter('host_database.retry')) == (alone, 4)


def test_a_program_that_registers_dynamically_leaves_the_runs_config_as_it_is():
    et.load_config(['cartpole'])
    alone = active_config()
    gin.parse_config('from __gin__ import dynamic_registration\nimport colorsys\ncolorsys.rgb_to_hls.r = 1')
    assert active_config() == alone
