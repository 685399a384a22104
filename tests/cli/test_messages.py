import pathlib
import shlex
import sys
import traceback

import gymnasium
import pytest

from episodic_trainer.cli.messages import print_warning
from episodic_trainer.cli.parser import parse

STEPS = 'episode,x,y,action,reward,terminated\n0,1,2,1,1,0\n0,3,4,0,1,1\n'


@pytest.fixture
def own_module(command, tmp_path, monkeypatch):
    """Saves a module, and `mine.gin`, which imports it."""
    name = f'own_{tmp_path.name}'
    monkeypatch.setattr(sys, 'path', list(sys.path))

    def save(source, *bindings):
        (tmp_path / f'{name}.py').write_text(source)
        (tmp_path / 'mine.gin').write_text('\n'.join(["include 'cartpole'", f'import {name}', *bindings]))
        return tmp_path / f'{name}.py'

    return save


def test_flags_may_be_spelt_with_hyphens():
    args = parse(['train', '--output-dir=my-run', '--gin-param', 'a-b', 'my-config'])
    assert (args.output_dir, args.gin_param, args.configs) == ('my-run', ['a-b'], ['my-config'])


@pytest.mark.parametrize(('flag', 'hint'), [('--epcohs=1', "mean '--epochs'"), ('--lr', 'is a binding')])
def test_an_unknown_flag_gets_its_commands_usage(capsys, flag, hint):
    with pytest.raises(SystemExit, match='2'):
        parse(['train', flag])
    error = capsys.readouterr().err
    assert error.startswith('usage: episodic-trainer train')
    assert hint in error


@pytest.mark.parametrize(
    ('arguments', 'hint'),
    [
        (['steps.csv'], 'after --data'),
        (['Run.n_epochs=1'], 'its own --gin_param'),
        (['run'], 'run/config.gin --output_dir run'),
        (['sweep'], 'sweep/best.gin'),
        (['mien.gin'], "mean 'mine.gin'"),
        (['--gin_param', 'Experiment.env=CartPole-v1'], '"Experiment.env=\'CartPole-v1\'"'),
        (['--gin_param', 'SupervisedTrainer.target=@target_return()'], 'write @target_return.'),
    ],
)
def test_a_misplaced_argument_is_shown_its_place(command, arguments, hint):
    for path in map(pathlib.Path, ('steps.csv', 'run/config.gin', 'sweep/sweep.json', 'mine.gin')):
        path.parent.mkdir(exist_ok=True)
        path.write_text(STEPS)
    error = command('train', *arguments, status=2).err
    assert hint in error
    assert 'ast.' not in error


def test_the_flag_that_a_readers_error_offers_works(command):
    pathlib.Path('steps.csv').write_text(STEPS)
    flag = command('inspect', 'steps.csv', status=2).err.partition('As a flag:')[2]
    flag = flag.replace('a name', 'x').replace('another', 'y')
    assert 'int64[2]' in command('inspect', 'steps.csv', *shlex.split(flag)).out


def test_a_folder_of_data_may_hold_runs_and_sweeps(command):
    pathlib.Path('steps.csv').write_text(STEPS.replace('x,y', 'obs_0,obs_1'))
    for name, text in {
        'runs/a/config.gin': '',
        'runs/a/metrics.jsonl': '{"epoch": 1}\n',
        'runs/a/set_aside/metrics.jsonl': '{"epoch": 1}\n',
        'runs/b/config.gin': '',
        'runs/b/metrics.jsonl': '{"epoch": 1}\n{"epoch": 2}\n',
        'runs/c/sweep.json': '{}',
        'runs/c/results.csv': 'rank,mean\n1,2\n',
    }.items():
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text(text)
    printed = command('inspect', '.')
    assert 'Steps     2' in printed.out
    assert 'runs/' not in printed.out + printed.err


def test_train_says_what_it_reads_even_with_a_target_of_the_users(command):
    pathlib.Path('logs').mkdir()
    for name in ('a.csv', 'a.csv~'):
        pathlib.Path('logs', name).write_text('obs,action,reward,done,note\n1,0,1,0,ok\n2,1,1,1,ok\n')
    bindings = ['SupervisedTrainer.target = @target_return', 'SupervisedTrainer.n_steps_per_epoch = 1']
    flags = [f'--gin_param={binding}' for binding in bindings]
    printed = command('train', '--data', 'logs', '--epochs', '1', *flags).out
    for line in ('Files: a.csv', '  left out: a.csv~ (a backup', '  left out: note (not numbers)'):
        assert f'\n{line}' in printed


def test_a_syntax_error_in_a_module_is_not_blamed_on_the_config(command, own_module):
    module = own_module('\n\ndef f(:\n')
    assert f'{module}, line 3' in command('train', 'mine.gin', status=2).err


def test_a_name_that_two_functions_have_is_pointed_out(command, own_module):
    own_module(
        "import gin\nfor module in 'ab':\n    gin.configurable('target_twin', module)(lambda episode: 0)\n",
        'SupervisedTrainer.target = @target_twin',
    )
    error = command('train', 'mine.gin', status=2).err
    assert all(part in error for part in ('a.target_twin', 'b.target_twin', 'Rename'))


def test_an_error_while_importing_keeps_its_place(command, own_module):
    module = own_module("size = int('many')\n")
    with pytest.raises(ValueError, match='many') as caught:
        command('train', 'mine.gin')
    assert traceback.extract_tb(caught.tb)[-1].filename == str(module)


def test_a_traceback_starts_at_the_users_code(command, own_module):
    module = own_module(
        'import gin\n@gin.configurable\ndef target_faulty(episode): return 1 / 0\n',
        "SupervisedTrainer.target = {'value': @target_faulty}",
    )
    with pytest.raises(ZeroDivisionError) as caught:
        command('train', 'mine.gin')
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert [file for file in files if '/tests/' not in file] == [str(module)]


@pytest.mark.parametrize(
    ('arguments', 'package'),
    [
        (['train', '--ray_address', 'local'], 'ray'),
        (['sweep', 'sweeps/sparse_reward', '--ray_address', 'local'], 'ray'),
        (['export', 'run', '--format', 'onnx'], 'tf2onnx'),
    ],
)
def test_a_missing_extra_is_named_before_any_work(command, monkeypatch, arguments, package):
    monkeypatch.setitem(sys.modules, package, None)
    printed = command(*arguments, status=2)
    assert f"needs the package '{package}'" in printed.err
    assert not printed.out
    assert not list(pathlib.Path().iterdir())


def test_gymnasiums_warnings_lose_their_colour_codes(capsys):
    with pytest.warns(UserWarning, match='out of date') as caught:
        gymnasium.logger.warn('It is out of date.')
    print_warning(str(caught[0].message))
    assert capsys.readouterr().err == 'Warning: It is out of date.\n'
