import dataclasses
import inspect
import subprocess
import sys

import gin

import episodic_trainer as et


def test_importing_the_package_loads_nothing_slow():
    slow = {
        'tensorflow',
        'keras',
        'gymnasium',
        'numba',
        'h5py',
        'pyarrow',
        'ray',
        'optuna',
        'onnxruntime',
        'scipy',
    }
    program = f'import sys, episodic_trainer; print({slow} & set(sys.modules))'
    assert subprocess.check_output([sys.executable, '-c', program], text=True).strip() == 'set()'


def test_gin_knows_every_public_function_and_class_that_takes_options():
    def is_data(thing):
        return inspect.isclass(thing) and (
            issubclass(thing, tuple | Exception) or dataclasses.is_dataclass(thing)
        )

    def is_known(name):
        try:
            return gin.get_configurable(name)
        except ValueError:
            return False

    unknown = {name for name in et.__all__ if not is_known(name) and not is_data(getattr(et, name))}
    bases = {
        name
        for name in unknown
        if inspect.isabstract(getattr(et, name)) or getattr(getattr(et, name), '_is_protocol', False)
    }
    assert unknown - bases - {'diagnose', 'read_sweep', 'report_facts', 'write_report'} == {
        'Callback',
        'CompressedEpisode',
        'HeadActivation',
        'Policy',
        'Predictor',
        'bind_env_defaults',
        'copy_env',
        'legal_actions',
        'load_config',
        'load_policy',
    }
