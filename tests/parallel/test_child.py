import os
import signal
import subprocess
import sys

import pytest

from tests.sweeps.helpers import is_gone, wait_until

PARENT = """
import os, time
from episodic_trainer.parallel.child import Child

child = Child('timeit', '-n1', 'import time; time.sleep(600)')
if not (fork := os.fork()):
    time.sleep(600)
print(child.pid, fork, flush=True)
time.sleep(600)
"""


@pytest.mark.skipif(not hasattr(os, 'fork'), reason='forks')
def test_a_child_dies_with_its_parent_though_a_fork_of_the_parent_lives_on():
    environment = os.environ | {'PYTHONPATH': os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, '-c', PARENT], stdout=subprocess.PIPE, env=environment) as parent:
        child, fork = map(int, parent.stdout.readline().split())
        was_alive = not is_gone(child)
        parent.kill()
    try:
        wait_until(lambda: is_gone(child))
        assert was_alive and not is_gone(fork)
    finally:
        os.kill(fork, signal.SIGKILL)
