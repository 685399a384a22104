"""The two kinds of worker, behind one interface: a local process, and a Ray actor."""

import os
from typing import Any, Protocol

from episodic_trainer.parallel.child import Child, ChildLost, thread_limits
from episodic_trainer.parallel.worker import Worker


class Link(Protocol):
    """One thread uses `call`, first with an empty message to wait for the start. Any thread may `kill`."""

    def call(self, message: bytes) -> bytes: ...

    def kill(self) -> None: ...


def process_link() -> Link:
    return Child(f'{Worker.__module__}:Worker', env=thread_limits(1) | os.environ)


class RayLink:
    """An actor with one CPU. It waits for as long as the cluster has none to spare."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._actor = ray.remote(Worker).options(num_cpus=1, scheduling_strategy='SPREAD').remote()

    def call(self, message: bytes) -> bytes:
        try:
            return self._ray.get(self._actor.handle.remote(message))
        except self._ray.exceptions.RayError as error:
            raise ChildLost(' '.join(str(error).split())[-300:]) from None

    def kill(self) -> None:
        self._ray.kill(self._actor)
