import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import episodic_trainer as et
et.play(et.in_a_row_env, et.RandomAgent()), et.GumbelAgent(), et.PUCTAgent()
[episode] = et.play('CartPole-v1', et.RandomAgent())
et.SupervisedTrainer(et.infer_signature(episode, target=et.target_return), priority_exponent=1).get_state()
assert 'numba' not in sys.modules
from episodic_trainer.support.compiled import compiled

@compiled
def double(x):
    return 2 * x

print(double(21))
"""


@pytest.mark.parametrize('is_writable', [True, False])
def test_numba_waits_for_a_search_or_a_row_and_caches_only_where_it_can(tmp_path, is_writable):
    (tmp_path / 'script.py').write_text(SCRIPT)
    if not is_writable:  # A file in a folder's place stops even the superuser.
        (tmp_path / '__pycache__').touch()
    nowhere = str(tmp_path / 'script.py' / 'cache')
    variables = {'NUMBA_CACHE_DIR': nowhere, 'XDG_CACHE_HOME': nowhere, 'HOME': nowhere}
    variables['PYTHONPATH'] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [sys.executable, tmp_path / 'script.py'], env=os.environ | variables, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ('42\n', '')
    assert bool([*tmp_path.rglob('*.nbi')]) == is_writable
