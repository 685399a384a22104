"""A forward pass that JAX has exported, which runs on any of its devices."""

import dataclasses
import functools
from typing import Any, ClassVar

import numpy as np

from episodic_trainer.inference.runtimes import Session
from episodic_trainer.support.lazy_jax import jax


@dataclasses.dataclass(frozen=True)
class JaxProgram(Session):
    """It is its own session, for any thread. It needs neither Keras nor the code of the model's layers.

    Attributes:
        content: A serialised `jax.export.Exported` of `(weights, feed)`, for any batch size.
        weights: Its first argument.
        device: A platform and an index, such as 'GPU:1'.
        is_64_bit: Whether it was traced with JAX's 64-bit types.
    """

    content: bytes
    weights: Any
    device: str
    is_64_bit: bool
    name: ClassVar[str] = 'jax'

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxProgram, (self.content, self.weights, self.device, self.is_64_bit)

    def start(self) -> Session:
        return self

    @functools.cached_property
    def _device(self) -> Any:
        platform, _, index = self.device.lower().partition(':')
        devices = jax.local_devices(backend=platform)
        return devices[int(index) % len(devices)]  # A worker may see fewer.

    @functools.cached_property
    def _placed(self) -> Any:
        return jax.device_put(self.weights, self._device)

    def run(self, feed: list[np.ndarray]) -> list[np.ndarray]:
        size, feed = len(feed[0]), padded_feed(feed)
        with jax.enable_x64(self.is_64_bit), jax.default_device(self._device):  # It may have no weights.
            outputs = _compiled(self.content)(self._placed, feed)
        return [np.asarray(output)[:size].copy() for output in outputs]


def padded_feed(feed: list[np.ndarray]) -> list[np.ndarray]:
    """Repeats the last row up to a power of two, since JAX compiles anew for each size."""
    size = len(feed[0])
    padded = 1 << (size - 1).bit_length()
    return feed if padded == size else [array.take(np.arange(padded), 0, mode='clip') for array in feed]


@functools.lru_cache(16)
def _compiled(content: bytes) -> Any:
    """The snapshots of one network share what has been compiled, in workers too."""
    return jax.jit(jax.export.deserialize(bytearray(content)).call, keep_unused=True)
