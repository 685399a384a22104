"""The compiled loops, which are imported with Numba once a buffer first holds a row."""

from typing import Any


class _Kernels:
    def __getattr__(self, name: str) -> Any:
        if name not in ('draws', 'eviction', 'queues'):
            raise AttributeError(name)
        from episodic_trainer.replay.kernels import draws, eviction, queues

        vars(self).update(draws=draws, eviction=eviction, queues=queues)
        return vars(self)[name]


kernels = _Kernels()
