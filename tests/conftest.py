import gc
import os

# NumPy reads this as it is imported. Its spare threads spin, on cores that the other test process needs.
os.environ.setdefault('OPENBLAS_NUM_THREADS', '1')

import gin
import hypothesis
import pytest

from episodic_trainer.cli.main import main

pytest_plugins = ['tests.ray_cluster']

os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
gc.set_threshold(50_000)  # Tracing makes so many objects that collecting them often takes much of the time.

hypothesis.settings.register_profile(
    'seeded',
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile('seeded')

BACKEND = os.environ.setdefault('KERAS_BACKEND', 'tensorflow')
# The tests' models are so small that compiling them takes far longer than running them.
QUICK_XLA = os.environ.setdefault(
    'XLA_FLAGS',
    '--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1 '
    '--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true',
)
if BACKEND == 'jax':
    os.environ.setdefault('JAX_NUM_CPU_DEVICES', '2')
    os.environ.setdefault('JAX_DISABLE_MOST_OPTIMIZATIONS', '1')
    import jax

    os.environ['XLA_FLAGS'] += ' --xla_cpu_use_fusion_emitters=false'
    jax.numpy.zeros(1)  # JAX reads the flags now. TensorFlow would abort on that last one.
    os.environ['XLA_FLAGS'] = QUICK_XLA

QUICK_FOLDERS = ('tests/core/', 'tests/envs/', 'tests/formats/', 'tests/functions/')


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps each file in one process, where its tests share fixtures and whatever XLA has compiled.

    xdist hands out single tests after all groups, so those of the quick folders even out the end.
    """
    items.sort(key=lambda item: item.nodeid.startswith(QUICK_FOLDERS))  # Or a slow file of one test ends it.
    for item in items:
        if not item.nodeid.startswith(QUICK_FOLDERS) and not item.get_closest_marker('xdist_group'):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    for framework in {'tensorflow', 'jax'} - {BACKEND}:
        if item.get_closest_marker(f'{framework}_only'):
            pytest.skip(f'It needs KERAS_BACKEND={framework}.')


def pytest_sessionfinish():
    gc.freeze()  # Otherwise pytest and Python search TensorFlow's objects many times on their way out.


@pytest.fixture(autouse=True)
def _no_gin_bindings():
    yield
    gin.clear_config()


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process and in a scratch folder; returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, bind=(), status=0):
        gin.clear_config()
        actual = main([*map(str, arguments), *(f'--gin_param={each}' for each in bind)])
        printed = capfd.readouterr()
        assert actual == status, printed.err
        return printed

    return run
