"""The commands in bin/, run in a tiny checkout that needs no network to install."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import packaging
import pytest
from packaging.requirements import Requirement

from episodic_trainer.cli.main import main

ROOT = Path(__file__).parents[1]
REPORT = 'import json, os, sys; print(json.dumps([sys.prefix, os.getcwd(), sys.argv[1:]]))'
FAILS_ON_ONE_BACK_END = """
import os, sys
backend = os.environ.get('KERAS_BACKEND', 'tensorflow')
print(backend, sys.argv[-1])
sys.exit(backend == os.environ.get('FAILING'))
"""
BACKEND = """
import shutil
def build_editable(directory, *_, **__):
    shutil.copy('wheels/project-1-py3-none-any.whl', directory)
    return 'project-1-py3-none-any.whl'
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_wheel(folder, name, metadata=''):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f'{name}-1-py3-none-any.whl', 'w') as wheel:
        wheel.writestr(f'{name}.py', '')
        info = f'{name}-1.dist-info'
        wheel.writestr(f'{info}/METADATA', f'Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}')
        wheel.writestr(f'{info}/WHEEL', 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n')
        wheel.writestr(f'{info}/RECORD', '')


def make_checkout(folder, requirements):
    checkout = folder / 'my checkout'
    shutil.copytree(ROOT / 'bin', checkout / 'bin')
    write(checkout / 'setup.py', f"REQUIREMENTS = {requirements}\nEXTRAS = {{'formats': [], 'test': []}}")
    write(checkout / 'constraints.txt', '')
    write(checkout / 'episodic_trainer/__init__.py', '')
    write(checkout / 'episodic_trainer/__main__.py', REPORT)
    write(checkout / 'episodic_trainer/cli/parser.py', 'def parse(arguments): pass')
    return checkout


def start(command, *arguments, cwd, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    return subprocess.Popen(
        [command, *arguments],
        cwd=cwd,
        env={'PATH': path, 'PIP_NO_INDEX': '1', 'PIP_CONFIG_FILE': os.devnull, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_train_uses_a_suitable_python_as_it_is_through_a_link_from_another_folder(tmp_path):
    checkout = make_checkout(tmp_path, ['numpy>=2', 'absent; sys_platform == "nowhere"'])
    (tmp_path / 'link').symlink_to(checkout / 'bin/train')
    output, errors = start('./link', '--data', 'my file', '', cwd=tmp_path).communicate()
    assert json.loads(output) == [sys.prefix, str(tmp_path), ['train', '--data', 'my file', '']]
    assert not errors
    assert not (checkout / '.venv').exists()


@pytest.mark.parametrize('command', ['train', 'sweep', 'episodic-trainer'])
def test_no_command_imports_from_the_current_folder(tmp_path, command):
    checkout = make_checkout(tmp_path, [])
    for name in ('json', 'runpy', 'episodic_trainer'):
        write(tmp_path / f'sent/{name}.py', 'raise SystemExit("It ran.")')
    output, errors = start(checkout / 'bin' / command, cwd=tmp_path / 'sent').communicate()
    assert (json.loads(output)[1], errors) == (str(tmp_path / 'sent'), '')


def test_test_runs_each_tool_in_the_checkout_and_stops_at_a_failure(tmp_path):
    checkout = make_checkout(tmp_path, [])
    for tool in ('ruff', 'mypy', 'pytest'):
        write(checkout / f'{tool}.py', REPORT)
    write(checkout / 'importlinter/__init__.py', '')
    write(checkout / 'importlinter/cli.py', f'def lint_imports_command(): {REPORT}')
    write(tmp_path / 'mine', '')
    output, _ = start(checkout / 'bin/test', 'mine::case', '-k', 'mine', cwd=tmp_path).communicate()
    _, folders, arguments = zip(*map(json.loads, output.splitlines()), strict=True)
    assert set(folders) == {str(checkout)}
    for_pytest = ['-n', '3', '--dist', 'loadgroup', f'{tmp_path}/mine::case', '-k', 'mine']
    assert arguments == (['check'], ['format', '--check'], [], ['--no-logo'], for_pytest)

    write(checkout / 'pytest.py', FAILS_ON_ONE_BACK_END)
    for failing, status in ('neither', 0), ('jax', 1), ('tensorflow', 1):
        process = start(checkout / 'bin/test', cwd=tmp_path, FAILING=failing)
        ending = process.communicate()[0].splitlines()[-4:]
        assert ending == ['tensorflow loadgroup', '', 'On JAX:', 'jax tests/inference']
        assert process.returncode == status

    write(checkout / 'mypy.py', 'raise SystemExit(3)')
    process = start(checkout / 'bin/test', 'mine', cwd=tmp_path)
    assert len(process.communicate()[0].splitlines()) == 2
    assert process.returncode == 3
    assert start(checkout / 'bin/test', cwd=tmp_path).wait() == 3


def test_a_failed_install_is_completed_once_by_two_commands_started_together(tmp_path):
    checkout = make_checkout(tmp_path, ['needed>=1'])
    write(checkout / 'backend.py', BACKEND)
    build_system = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    write(checkout / 'pyproject.toml', build_system)
    write_wheel(checkout / 'wheels', 'project', 'Requires-Dist: needed\nProvides-Extra: formats\n')
    shutil.copytree(Path(packaging.__file__).parent, tmp_path / 'path/packaging')
    variables = {'PIP_FIND_LINKS': (checkout / 'wheels').as_uri(), 'PYTHONPATH': str(tmp_path / 'path')}

    failed = start(checkout / 'bin/train', cwd=tmp_path, **variables)
    errors = failed.communicate()[1]
    assert 'No matching distribution found for needed' in errors and 'run the same command again' in errors
    assert failed.returncode == 2

    # What a kill leaves in the middle of a package: its metadata without its code.
    (packages,) = checkout.glob('.venv/lib/*/site-packages')
    write(packages / 'needed-1.dist-info/METADATA', 'Metadata-Version: 2.1\nName: needed\nVersion: 1\n')
    write(packages / 'users_own.py', '')
    write_wheel(checkout / 'wheels', 'needed')
    processes = [start(checkout / 'bin/train', cwd=tmp_path, **variables) for _ in range(2)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert [json.loads(output)[0] for output in outputs] == [str(checkout / '.venv')] * 2
    [line] = [line for line in ''.join(errors).splitlines() if not line.startswith('Waiting for')]
    assert line.startswith('Setting up')
    assert (packages / 'needed.py').exists()
    assert any(packages.glob('__pycache__/needed.*.pyc'))
    assert (packages / 'users_own.py').exists()


@pytest.mark.parametrize(
    'words', ['train --help', 'sweep -h', 'episodic-trainer --version', 'episodic-trainer export --fromat x']
)
def test_help_and_mistakes_in_flags_are_answered_with_nothing_installed(tmp_path, capsys, monkeypatch, words):
    checkout = make_checkout(tmp_path, ['absent'])
    shutil.rmtree(checkout / 'episodic_trainer')
    for name in ('episodic_trainer', 'configs'):
        (checkout / name).symlink_to(ROOT / name)
    write(tmp_path / 'bare/python3', f'#!/bin/sh\nexec "{sys.executable}" -S "$@"').chmod(0o755)
    (tmp_path / 'bare/readlink').symlink_to(shutil.which('readlink'))
    command, *arguments = words.split()
    process = start(checkout / 'bin' / command, *arguments, cwd=tmp_path, PATH=str(tmp_path / 'bare'))

    monkeypatch.setenv('COLUMNS', '80')
    with pytest.raises(SystemExit) as installed:
        main(words.removeprefix('episodic-trainer').split())
    assert process.communicate() == capsys.readouterr()
    assert process.returncode == installed.value.code
    assert not (checkout / '.venv').exists()


def test_an_old_python_is_refused_by_its_version(tmp_path):
    checkout = make_checkout(tmp_path, [])
    write(tmp_path / 'old/python3', '#!/bin/sh\n[ "$1" = --version ] && echo Python 3.8.2').chmod(0o755)
    (tmp_path / 'old/readlink').symlink_to(shutil.which('readlink'))
    process = start(checkout / 'bin/train', cwd=tmp_path, PATH=str(tmp_path / 'old'))
    assert 'needs Python 3.11 or newer, but PATH has Python 3.8.2' in process.communicate()[1]
    assert process.returncode == 2


SETUP = runpy.run_path(str(ROOT / 'setup.py'))


@pytest.mark.parametrize(
    'needed', list(map(Requirement, SETUP['REQUIREMENTS'] + SETUP['EXTRAS']['test'])), ids=lambda r: r.name
)
def test_every_requirement_has_a_tested_version_that_meets_it(needed):
    pins = map(Requirement, re.findall(r'^\w.*', (ROOT / 'constraints.txt').read_text(), re.MULTILINE))
    [[tested]] = [
        pin.specifier for pin in pins if pin.name == needed.name and (not pin.marker or pin.marker.evaluate())
    ]
    assert tested.version in needed.specifier
