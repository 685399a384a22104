import json
import subprocess
import sys

import pytest

from tests.reports.report_samples import lines, write_run, write_sweep


@pytest.fixture
def run(tmp_path):
    folder = write_run(tmp_path / 'runs/first', lines(eval__return_mean=[3, float('nan'), 5]))
    with (folder / 'metrics.jsonl').open('a') as file:
        file.write('{"epoch": 4, "eval/ret')
    return folder


def test_it_writes_the_page_into_the_folder_without_importing_tensorflow(run):
    code = (
        'import sys; from episodic_trainer.cli.main import main; main(sys.argv[1:]); '
        'assert not {"tensorflow", "keras", "matplotlib"} & set(sys.modules)'
    )
    printed = subprocess.check_output([sys.executable, '-c', code, 'report', run], text=True)
    assert printed == f'After 3 epochs, the evaluation return is 5.\nThe report is {run}/report.html.\n'
    assert 'the evaluation return is 5.' in (run / 'report.html').read_text('utf-8')


def test_json_is_one_strict_object_and_writes_a_page_only_on_request(command, run, tmp_path):
    facts = json.loads(command('report', run, '--json').out, parse_constant=pytest.fail)
    assert (facts['kind'], facts['name'], facts['latest']) == ('run', 'first', {'eval/return_mean': 5})
    assert not list(tmp_path.rglob('*.html'))
    write_sweep(tmp_path / 'sweep', [({'A.x': str(x)}, [lines(eval__return_mean=[x])]) for x in (1, 2)])
    facts = json.loads(command('report', 'sweep', '--json', '--output', 'new/page.html').out)
    assert [(each['bindings'], each['mean']) for each in facts['settings']] == [
        ({'A.x': '2'}, 2),
        ({'A.x': '1'}, 1),
    ]
    assert list(tmp_path.rglob('*.html')) == [tmp_path / 'new/page.html']


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['nowhere'], 'It does not exist.'),
        (['runs'], 'Did you mean runs/first?'),
        (['runs/first/metrics.jsonl'], 'Did you mean runs/first?'),
        (['.'], 'Give the --output_dir'),
        (['runs/first', '--output', 'runs/first/metrics.jsonl'], 'exists and is not an HTML page'),
        (['runs/first', '--output', 'runs/first/config.gin/page.html'], 'Cannot write'),
    ],
)
def test_a_mistake_is_named_and_nothing_is_overwritten(command, run, arguments, message):
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert message in command('report', *arguments, status=2).err
    assert {path: path.read_bytes() for path in run.iterdir()} == before
