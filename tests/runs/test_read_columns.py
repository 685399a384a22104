"""A run's columns are named on export, and other data must have them in the same places."""

import pathlib

import gin
import pytest

import episodic_trainer as et
from episodic_trainer.runs.read_columns import check_columns, read_layout

QUICK = ['SupervisedTrainer.n_steps_per_epoch=1', 'KerasNetwork.jit_compile=False', 'mlp.hidden_sizes=(2,)']


def write(name, header):
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(f'episode,{header},action,reward\n0,1,5,up,0\n0,2,7,left,1\n')


def train(command, *flags, bind=(), **options):
    return command('train', '--epochs', 1, *flags, bind=[*QUICK, *bind], **options)


def test_columns_with_the_usual_names(command):
    write('old/9.csv', 'obs_y,obs_x')  # It is read first, and so sets the order.
    write('old/10.csv', 'obs_x,obs_y')
    train(command, '--data', 'old', '--output_dir', 'run')
    printed = command('export', 'run', '--format', 'keras').out
    assert "Input columns: obs_y, obs_x\nActions: 0 = 'left', 1 = 'up'" in printed

    message = "from ['obs_y', 'obs_x'], but"
    assert message in command('evaluate', 'run', '--data', 'old/10.csv', status=2).err
    assert message in train(command, '--data', 'old/10.csv', '--init_from', 'run', status=2).err
    mended = ["open_dataset.columns={'observation': ['obs_y', 'obs_x']}"]
    command('evaluate', 'run', '--data', 'old/10.csv', bind=mended)
    gin.clear_config()
    write('other.csv', 'obs_y,obs_z')
    with pytest.warns(match='for the old column in its place'):
        check_columns('run', et.open_dataset('other.csv'))

    write('old/9.csv', 'obs_x,obs_y ')
    assert read_layout('run') == {}


def test_listed_columns_are_known_without_the_old_file(command):
    write('old.csv', 'x,y')
    listed = ["NAMES=['y', 'x']", "open_dataset.columns={'observation': %NAMES, 'time': None}"]
    train(command, '--data', 'old.csv', '--output_dir', 'run', bind=listed)
    pathlib.Path('old.csv').rename('new.csv')
    swapped = "open_dataset.columns={'observation': ['x', 'y']}"
    error = train(command, '--data', 'new.csv', '--init_from', 'run', bind=[swapped], status=2).err
    assert "from ['y', 'x'], but" in error
