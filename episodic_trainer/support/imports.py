"""Imports that wait until they are needed, so that `import episodic_trainer` stays quick."""

import contextlib
import gc
import importlib
import os
import pathlib
import re
import shlex
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.support.forks import check_not_forked


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it.

    Args:
        module: For example 'pyarrow.parquet'.
        extra: The extra in setup.py that holds it.
        purpose: What needs it, as the subject of a sentence: 'Reading Parquet'.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        checkout = pathlib.Path(__file__).parents[2]
        project = f'--editable "{checkout}' if (checkout / 'setup.py').is_file() else '"episodic_trainer'
        raise UsageError(
            f"{purpose} needs the package '{module.partition('.')[0]}', which cannot be imported ({error}). "
            f'Run: {shlex.quote(sys.executable)} -m pip install {project}[{extra}]"'
        ) from error


def is_users_code(path: str) -> bool:
    """Says whether a file or folder lies outside Python, the installed packages and this one."""
    if re.search(r'[/\\](site|dist)-packages[/\\]', path):
        return False
    libraries = (sysconfig.get_path('stdlib'), str(pathlib.Path(__file__).parents[1]))
    return not any(map(pathlib.Path(path).is_relative_to, libraries))


_GREETING = re.compile(
    rb'WARNING: All log messages before absl|[IW]0000 |INFO: Created TensorFlow Lite'
    rb'|error: XDG_RUNTIME_DIR'  # pygame, as it looks for a screen that it does not need.
)
_redirection = threading.RLock()


@contextlib.contextmanager
def without_greetings() -> Iterator[None]:
    """Filters standard error for the start-up lines of TensorFlow, LiteRT and pygame."""
    if sys.__stderr__ is None:
        yield
        return
    with _redirection, tempfile.TemporaryFile() as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            os.write(2, b''.join(line for line in captured if not _GREETING.match(line)))


def _import_explaining(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = str(error.name).partition('.')[0]
        if missing == 'jax':
            import_extra('jax', 'jax', 'KERAS_BACKEND=jax')
        if missing == 'tensorflow':
            other = ', or train on JAX with KERAS_BACKEND=jax' if name == 'keras' else ''
            raise MissingFramework(f'This needs TensorFlow. Run "pip install tensorflow"{other}.') from error
        raise


class MissingFramework(UsageError, ImportError):
    """TensorFlow is not installed."""


class LazyModule:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_ready = False

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith('_'):  # Introspection must not set off a slow import.
            raise AttributeError(attribute)
        if self._is_ready and (module := sys.modules.get(self._name)):
            return getattr(module, attribute)
        if self._name not in sys.modules:
            os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
            os.environ.setdefault('TF_FORCE_GPU_ALLOW_GROWTH', 'true')  # So that trials can share a GPU.
            os.environ.setdefault('XLA_PYTHON_CLIENT_PREALLOCATE', 'false')  # The same for JAX.
            with without_greetings(), contextlib.ExitStack() as undo:
                if gc.isenabled():  # A large import makes very many objects and frees hardly any.
                    gc.disable()
                    undo.callback(gc.enable)
                _import_explaining(self._name)
        module = importlib.import_module(self._name)  # This waits for another thread's import to end.
        self._is_ready = True
        return getattr(module, attribute)


class ThreadedModule(LazyModule):
    """One whose threads a forked process lacks, so that it would hang there."""

    def __getattr__(self, attribute: str) -> Any:
        if not attribute.startswith('_'):
            check_not_forked()
        return super().__getattr__(attribute)


gym: Any = LazyModule('gymnasium')
tqdm: Any = LazyModule('tqdm')
av: Any = LazyModule('av')
numcodecs: Any = LazyModule('numcodecs')
