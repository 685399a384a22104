"""Checks and sets up environments for environment.sh.

environment.py check EXTRA      exits with 0 if this interpreter has the requirements
environment.py install EXTRA    gives them to the checkout's .venv
environment.py parse ARGUMENTS  answers --help or a mistake as episodic-trainer does, or else exits with 3

EXTRA is one from setup.py, or several with commas between them.
"""

import contextlib
import fcntl
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / '.venv'
PYTHON = VENV / 'bin' / 'python'
OLDEST_PYTHON = (3, 11)
UNFINISHED = '.installing'
"""A file that lies in an environment from the start of an install until it has succeeded."""


def is_suitable(extra: str) -> bool:
    """Says whether this interpreter has the requirements, without importing any of them."""
    if sys.version_info < OLDEST_PYTHON or Path(sys.prefix, UNFINISHED).exists():
        return False
    try:
        from packaging.requirements import Requirement  # It comes with TensorFlow.
    except ImportError:
        return False
    setup, versions = runpy.run_path(str(ROOT / 'setup.py')), _installed_versions()
    extras = [each for name in extra.split(',') for each in setup['EXTRAS'][name]]
    for needed in map(Requirement, setup['REQUIREMENTS'] + extras):
        if needed.name == 'tensorflow' and extra == 'formats,jax':  # JAX trains without it.
            continue
        if needed.marker is None or needed.marker.evaluate():
            version = versions.get(_normalized(needed.name))
            if version is None or not needed.specifier.contains(version, prereleases=True):
                return False
    return True


def _installed_versions() -> dict[str, str]:
    """Reads folder names. This runs before every command, and importlib.metadata would double its time."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            if entry.endswith('.dist-info'):
                name, _, version = entry.removesuffix('.dist-info').rpartition('-')
                versions.setdefault(_normalized(name), version)
    return versions


def _normalized(name: str) -> str:
    return name.lower().replace('-', '_')


def install(extra: str) -> None:
    """Makes or completes .venv, keeping whatever else is installed in it."""
    with open(ROOT / '.venv.lock', 'w') as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f'Waiting for another process to finish setting up {VENV}.', flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _succeeds(PYTHON, __file__, 'check', extra):
            return

        with contextlib.closing(_Progress(lock.fileno())) as progress:
            _install(extra, progress)
            progress.show('done')


def _install(extra: str, progress: '_Progress') -> None:
    if not _succeeds(PYTHON, '-c', f'import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})'):
        progress.run('starting', sys.executable, '-m', 'venv', '--clear', '--without-pip', VENV)
    elif not (VENV / 'pyvenv.cfg').exists():  # Without it, pip would install into the base Python.
        progress.run('starting', sys.executable, '-m', 'venv', '--without-pip', VENV)
    (VENV / UNFINISHED).touch()
    _forget_half_installed()
    if not any(VENV.glob('lib/python*/site-packages/pip-*.dist-info')):
        progress.run('starting', PYTHON, '-m', 'ensurepip', '--default-pip')
    options = ['--quiet', '--disable-pip-version-check', '--no-compile', '--constraint', 'constraints.txt']
    progress.run('installing', PYTHON, '-m', 'pip', 'install', *options, '--editable', f'.[{extra}]')
    # Python itself may not be allowed to compile. pip would use one core, and leave this package out.
    folders = [ROOT / 'episodic_trainer', *VENV.glob('lib/python*/site-packages')]
    options = ['-q', '-j0', '-x', r'site-packages/.+/(tests|rllib)/']
    with contextlib.suppress(subprocess.CalledProcessError):
        progress.run('compiling', PYTHON, '-m', 'compileall', *options, *folders)
    (VENV / UNFINISHED).unlink()


class _Progress:
    """The one line that a set-up prints. On a terminal, it also shows the step and the seconds so far."""

    def __init__(self, lock: int) -> None:
        self._lock, self._started = lock, time.monotonic()
        if not sys.stdout.isatty():
            print(f'Setting up {VENV}. This takes a few minutes, once.', flush=True)

    def run(self, step: str, *command: object) -> None:
        """Runs a command and hides what it prints, which a `CalledProcessError` holds if it fails."""
        words = list(map(str, command))
        with tempfile.TemporaryFile('w+', errors='replace') as log:
            # A child inherits the lock, so it stays held if this process is killed and pip carries on.
            with subprocess.Popen(words, stdout=log, stderr=log, cwd=ROOT, pass_fds=[self._lock]) as child:
                while child.returncode is None:
                    self.show(step)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(timeout=1)
            if child.returncode:
                log.seek(0)
                raise subprocess.CalledProcessError(child.returncode, words, log.read())

    def close(self) -> None:
        if sys.stdout.isatty():
            print(flush=True)

    def show(self, step: str) -> None:
        if sys.stdout.isatty():
            line = f'Setting up .venv (a few minutes, once): {step}, {time.monotonic() - self._started:.0f} s'
            print(f'\r{line}\x1b[K', end='', flush=True)


def _forget_half_installed() -> None:
    """Removes the records of packages that pip did not finish, which it would take for installed."""
    for record in VENV.glob('lib/python*/site-packages/*.dist-info'):
        if not (record / 'INSTALLER').exists() or not (record / 'RECORD').exists():  # Written last.
            shutil.rmtree(record)


def _succeeds(*command: object) -> bool:
    try:
        return subprocess.run(list(map(str, command)), capture_output=True, cwd=ROOT).returncode == 0
    except OSError:
        return False


def parse(arguments: tuple[str, ...]) -> None:
    """Runs the program's own parser, which exits after help or a mistake."""
    package = sys.modules['episodic_trainer'] = types.ModuleType('episodic_trainer')
    package.__path__ = [str(ROOT / 'episodic_trainer')]  # Its __init__.py would import NumPy and gin.
    from episodic_trainer.cli import parser

    parser.parse(arguments)


def main(command: str, *arguments: str) -> int:
    if command == 'parse':
        parse(arguments)
        return 3
    [extra] = arguments
    if command == 'check':
        return 0 if is_suitable(extra) else 1
    try:
        install(extra)
    except KeyboardInterrupt:
        print('The set-up was interrupted. The same command carries on with it.')
        return 130
    except (subprocess.CalledProcessError, OSError) as error:
        print(getattr(error, 'output', ''), end='')
        cause = error if isinstance(error, OSError) else 'see the message above'
        print(
            f'Could not set up {VENV}: {cause}. Mend that and run the same command again, or install '
            f'"{ROOT}[{extra}]" with pip into an environment of your own and activate it.'
        )
        return 2
    return 0


if __name__ == '__main__':
    sys.exit(main(*sys.argv[1:]))
