import pytest

from tests.replay.warming import compile_kernels


@pytest.fixture(autouse=True, scope='session')
def _compiled():
    compile_kernels()
