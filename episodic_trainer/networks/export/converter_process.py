"""The process in which TensorFlow converts for a network on JAX, whose own process never imports it."""

import atexit
import importlib.util
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.lazy_keras import is_jax
from episodic_trainer.parallel.child import Child

_lock = threading.Lock()
_children: dict[int, Child] = {}  # By the process that started it, so that a fork gets its own.


def has_tensorflow() -> bool:
    return not is_jax() or importlib.util.find_spec('tensorflow') is not None


def require_tensorflow(purpose: str, otherwise: str = '') -> None:
    if not has_tensorflow():
        raise UsageError(
            f"{purpose} needs TensorFlow's converter, and TensorFlow is not installed. Run: "
            f'{shlex.quote(sys.executable)} -m pip install tensorflow{otherwise}'
        )


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of this package where TensorFlow may run: here, if Keras runs on it anyway.

    The other process starts once, and ends with this one.
    """
    if not is_jax():
        return function(*arguments)
    with _lock:
        child = _children.get(os.getpid())
        if child is None or child.poll() is not None:
            # TensorFlow aborts on a flag that only JAX's XLA knows.
            settings = os.environ | {
                'KERAS_BACKEND': 'tensorflow',
                'CUDA_VISIBLE_DEVICES': '',
                'XLA_FLAGS': '',
            }
            child = Child(f'{__name__}:Server', env=settings, stderr=subprocess.DEVNULL)
            _children[os.getpid()] = child
        try:
            result, error = child.call((function, arguments))
        except BaseException:  # After Ctrl-C, its answer would go to the next question.
            child.kill()
            raise
    if error is not None:
        raise error
    return result


@atexit.register
def _end() -> None:
    if child := _children.get(os.getpid()):
        child.kill()


class Server:
    def handle(self, message: Any) -> tuple[Any, Exception | None]:
        function, arguments = message
        try:
            return function(*arguments), None
        except UsageError as error:
            return None, type(error)(str(error))
        except Exception as error:  # Unpickling one of TensorFlow's would import it.
            return None, RuntimeError(str(error))

    def close(self) -> None:
        pass
