import json
import random

import pytest

from episodic_trainer.formats.tables import reader

pytestmark = pytest.mark.filterwarnings('error')


@pytest.mark.parametrize(
    'content',
    [
        '# Data\n\nEach row has an observation, an action, and a reward.\nThere are 3, 4, or 5 of them.\n',
        '| obs | action | reward |\n|---|---|---|\n| 1 | 2 | 3 |\n',
        json.dumps({'writer': 'x', 'episodes': [{'actions': [1, 2, 3], 'rewards': [1, 2, 3]}]}),
        json.dumps({'seeds': [1, 2, 3], 'actions': [[1, 2, 3]] * 3, 'rewards': [1, 2, 3]}, indent=1),
        json.dumps({'observation_space': 'Box', 'action_space': 'Discrete', 'total_steps': 3}),
        json.dumps({'obs_dim': 4, 'action_shape': [2], 'reward_scale': 1.0}),
        json.dumps({'obs': 'state', 'action': 'joints', 'reward': 'dense'}, indent=1),
        'mlp.hidden_sizes = (64, 64, 64, 64)\nconv.sizes = (32, 32, 32, 32)\n',
        b'\x1f\x8b not gzip',
        random.Random(0).randbytes(2000),
    ],
    ids=range(10),
)
def test_other_files_are_not_tables(tmp_path, content):
    (tmp_path / 'file').write_bytes(content if isinstance(content, bytes) else content.encode())
    assert not reader.detect(tmp_path / 'file')
