"""Where a network's weights and batches lie."""

from collections.abc import Callable
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.networks.backend_protocol import Devices
from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.support.lazy_jax import jax

# XLA would give YNNPACK all that it can take. With only the matrix products, convolutions train faster.
_CPU_OPTIONS = {'xla_cpu_experimental_ynn_fusion_type': 'LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT'}


def name_of(device: Any) -> str:
    """Returns a name such as 'GPU:1'."""
    return f'{device.platform.upper()}:{device.id}'


def _by_name() -> dict[str, Any]:
    return {name_of(each): each for each in (*jax.local_devices(), *jax.local_devices(backend='cpu'))}


def find_devices(wanted: Devices) -> list[str]:
    """Returns the full names of some devices, or of the first so many. It refuses any that is missing."""
    known, fastest = _by_name(), [name_of(each) for each in jax.local_devices()]
    fix = 'To split a CPU into several, set JAX_NUM_CPU_DEVICES.'
    if isinstance(wanted, int):
        if wanted > len(fastest):
            raise UsageError(f'devices is {wanted}, but JAX sees only {", ".join(fastest)}. {fix}')
        return fastest[:wanted]
    names = [str(name).upper().rpartition('/')[2].removeprefix('DEVICE:') for name in wanted]
    names = [name if ':' in name else f'{name}:0' for name in names]
    for given, name in zip(wanted, names, strict=True):
        if name not in known:
            raise UsageError(
                f'device is {given!r}, but JAX sees only {", ".join(known)}. Choose one of them. {fix}'
            )
    if len(set(names)) < len(names) or len({known[name].platform for name in names}) > 1:
        raise UsageError(f'devices is {list(wanted)}, but they must be different ones of one kind.')
    return names


class Placement:
    """Keeps a copy of the weights on each device, and gives each a share of every batch.

    XLA then computes what one device would: it joins the shares wherever a sum runs over the batch.
    """

    def __init__(self, names: list[str]) -> None:
        self.devices = [_by_name()[name] for name in names]
        self._mesh = jax.sharding.Mesh(np.array(self.devices), ('rows',))
        self.whole, self.is_cpu = self._sharding(), self.devices[0].platform == 'cpu'

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that runs on these devices, and leaves its results whole on each."""
        return jax.jit(
            function, out_shardings=self.whole, compiler_options=_CPU_OPTIONS if self.is_cpu else {}
        )

    def _sharding(self, *axes: str | None) -> Any:
        if len(self.devices) == 1:
            return jax.sharding.SingleDeviceSharding(self.devices[0])
        return jax.sharding.NamedSharding(self._mesh, jax.sharding.PartitionSpec(*axes))

    def put_batches(self, arrays: list[np.ndarray]) -> list[Tensor]:
        """Copies `[batches, B, ...]` arrays to the devices. Shares can be cut here only if they are equal."""
        is_even = not arrays[0].shape[1] % len(self.devices)
        return jax.device_put(arrays, self._sharding(None, 'rows') if is_even else self.whole)

    def split(self, batch: list[Tensor]) -> list[Tensor]:
        """Shares out a batch of any size. Outside a compiled function, each device gets all of it."""
        if len(self.devices) == 1:
            return batch
        if not isinstance(batch[0], jax.core.Tracer):
            return jax.device_put(batch, self.whole)
        return jax.lax.with_sharding_constraint(batch, self._sharding('rows'))

    def first_copy(self, array: Tensor) -> Tensor:
        """Returns the first device's copy of an array that each has whole."""
        return array if len(self.devices) == 1 else array.addressable_data(0)
