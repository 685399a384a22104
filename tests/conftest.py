import os

import gin
import hypothesis
import pytest

pytest_plugins = ['tests.ray_cluster']

os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')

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
