import contextlib
import io
import json
import pathlib

import numpy as np
import pytest

from episodic_trainer.cli import inspect
from episodic_trainer.cli.parser import parse

SAMPLES = sorted((pathlib.Path(__file__).parents[1] / 'formats' / 'samples').glob('*/truth.json'))


def run(*arguments, encoding='utf-8'):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as output:
        inspect.main(parse(['inspect', *map(str, arguments)]))
    output.seek(0)
    return output.read()


@pytest.mark.parametrize('truth', SAMPLES, ids=lambda path: path.parent.name)
def test_the_samples_are_described_truly(truth):
    episodes = json.loads(truth.read_text())['episodes']
    summary = json.loads(run(truth.parent, '--json'))
    assert summary['n_steps'] == sum(episode['length'] for episode in episodes)
    assert summary['return']['mean'] == pytest.approx(
        np.mean([each['return'] for each in episodes]), abs=1e-4
    )
    assert f'Episodes {len(episodes)} (' in ' '.join(run(truth.parent).split())


def test_the_report_shows_histograms_and_findings(tmp_path):
    (tmp_path / 'a.csv').write_text('obs,action,reward,done\n1.5,0,1,1\n1.5,0,1,1\nnan,1,2,0\n2.5,1,3,1\n3,')
    report = run(tmp_path / 'a.csv')
    assert f'  1  2  {"█" * 40}\n  2  1  {"█" * 20}\n' in report
    for words in ('Table (CSV)', 'NaN or infinity. (episode 2)', 'earlier one. (episode 1)', 'line 6'):
        assert words in ' '.join(report.split())


def test_names_from_files_cannot_steer_or_break_the_terminal(tmp_path):
    np.savez(
        tmp_path / 'a.npz', obs=[0, 1], act=[0, 1], rew=[0, 1], done=[0, 1], **{'größe\x1b[2J': [0, np.nan]}
    )
    report = run(tmp_path / 'a.npz', encoding='ascii')
    assert report.count('agent_info/gr\\xf6\\xdfe\\x1b[2J') == 2
    assert '\x1b' not in report
    assert '####' in report
