"""Noticing that this process is a fork of one in which TensorFlow or JAX had started."""

import os
import sys

from episodic_trainer.core.errors import UsageError

_started: str | None = None


def check_not_forked() -> None:
    """Refuses to go on in a fork of a process in which a framework had started: its threads are not here."""
    if _started:
        raise UsageError(
            f'This process was forked after {_started} had started, so {_started} would hang here. Start it '
            "with multiprocessing.get_context('spawn'), or give it network.predictor(), which runs on LiteRT."
        )


def _note_fork() -> None:
    global _started
    module = sys.modules.get('tensorflow.python.eager.context')
    if (context := module and module.context_safe()) and context._initialized:
        _started = 'TensorFlow'
    elif (bridge := sys.modules.get('jax._src.xla_bridge')) and bridge._backends:
        _started = 'JAX'


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_note_fork)
