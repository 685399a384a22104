"""The package as others get it: installed outside the checkout, from a wheel and from a git URL."""

import os
import pathlib
import shutil
import site
import subprocess
import sys
import sysconfig

import pytest

import episodic_trainer as et
from episodic_trainer.config.files import shipped_configs

ROOT = pathlib.Path(__file__).parents[1]
QUICK = [
    '--epochs=1',
    '--gin_param=SupervisedTrainer.n_steps_per_epoch=5',
    '--gin_param=Experiment.max_steps=9',
    '--gin_param=KerasNetwork.jit_compile=False',
]
NOT_A_USERS = ('PYTHONPATH', 'TF_CPP_MIN_LOG_LEVEL')
OFFLINE = ['--no-deps', '--no-index', '--no-build-isolation', '--no-cache-dir', '--quiet']


def run(*command, cwd, is_quiet=False):
    environment = {name: value for name, value in os.environ.items() if name not in NOT_A_USERS}
    environment['TF_ENABLE_ONEDNN_OPTS'] = '1'  # As on newer processors, where TensorFlow announces it.
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not (is_quiet and result.stderr), result.stderr
    return result.stdout


def installed(source, folder):
    """Returns the command of a new environment, which borrows only the dependencies from this one."""
    run(sys.executable, '-m', 'venv', '--without-pip', folder / 'env', cwd=folder)
    packages = pathlib.Path(sysconfig.get_path('purelib', 'venv', {'base': folder / 'env'}))
    (packages / 'borrowed.pth').write_text('\n'.join(site.getsitepackages()))
    run(folder / 'env/bin/python', '-m', 'pip', 'install', *OFFLINE, '--ignore-installed', source, cwd=folder)
    return folder / 'env/bin/episodic-trainer', packages / 'episodic_trainer'


def files(folder):
    paths = (path for path in folder.rglob('*') if path.is_file() and '__pycache__' not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def shipped_files():
    return files(ROOT / 'episodic_trainer') | {f'configs/{each}' for each in files(ROOT / 'configs')}


@pytest.fixture
def source(tmp_path):
    for name in ('episodic_trainer', 'configs'):
        shutil.copytree(ROOT / name, tmp_path / 'source' / name, ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('setup.py', 'pyproject.toml', 'MANIFEST.in', 'README.md'):
        shutil.copy(ROOT / name, tmp_path / 'source')
    return tmp_path / 'source'


def test_a_wheel_holds_every_file_and_trains_a_shipped_config_on_a_worker(source, tmp_path):
    run(sys.executable, '-m', 'pip', 'wheel', *OFFLINE, source, cwd=tmp_path)
    shutil.rmtree(source)
    command, package = installed(next(tmp_path.glob('*.whl')), tmp_path)
    assert files(package) == shipped_files()
    assert {'py.typed', *(f'configs/{name}.gin' for name in shipped_configs())} <= files(package)
    assert run(command, '--version', cwd=tmp_path) == f'episodic-trainer {et.__version__}\n'
    assert (package.parent / f'episodic_trainer-{et.__version__}.dist-info').is_dir()
    printed = run(command, 'train', 'awr', '--workers=1', *QUICK, cwd=tmp_path, is_quiet=True)
    assert 'Finished after epoch 1' in printed


@pytest.mark.skipif(not shutil.which('git'), reason='needs git')
def test_an_install_from_git_holds_every_file_and_reads_data(source, tmp_path):
    author = ['-c', 'user.name=test', '-c', 'user.email=test@example.invalid', '-c', 'commit.gpgsign=false']
    for arguments in (['init'], ['add', '.'], [*author, 'commit', '-m', 'All']):
        run('git', *arguments, cwd=source)
    command, package = installed(f'git+{source.as_uri()}', tmp_path)
    shutil.rmtree(source)
    assert files(package) == shipped_files()
    et.write_episodes(et.play('CartPole-v1', et.RandomAgent(), n_episodes=2), tmp_path / 'data')
    assert 'Episodes 2 (' in ' '.join(run(command, 'inspect', 'data', cwd=tmp_path).split())
