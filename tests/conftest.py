import gc
import os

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
