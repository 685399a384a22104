import pathlib

import pytest

from benchmarks import namespaces


def test_workers_a_sweep_and_services_outlast_a_node_that_has_none_of_our_files():
    pytest.importorskip('ray')
    if obstacle := namespaces.obstacle():
        pytest.skip(obstacle)
    program = pathlib.Path(__file__).with_name('losing_a_node.py')
    ended = namespaces.run_near(program, capture_output=True, text=True, timeout=400)
    assert ended.returncode == 0, ended.stdout + ended.stderr
