"""Noticing that this process is a fork of one in which TensorFlow had started."""

import os
import sys

from episodic_trainer.core.errors import UsageError

_is_forked = False


def check_not_forked() -> None:
    """Refuses to go on in a fork of a process in which TensorFlow had started: its threads are not here."""
    if _is_forked:
        raise UsageError(
            'This process was forked after TensorFlow had started, so TensorFlow would hang here. Start it '
            "with multiprocessing.get_context('spawn'), or give it network.predictor(), which runs on LiteRT."
        )


def _note_fork() -> None:
    global _is_forked
    module = sys.modules.get('tensorflow.python.eager.context')
    context = module and module.context_safe()
    _is_forked = bool(context and context._initialized)


if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_note_fork)
