"""The options that every buffer takes: how many rows it holds, where, and which it drops and samples."""

import dataclasses

from episodic_trainer.core.errors import UsageError, check_choice, check_count, check_range
from episodic_trainer.support.archive import Path
from episodic_trainer.support.compression import lz4_block

MAX_CAPACITY = 2**31 - 1
"""A key is a slot number in its low 32 bits, under 31 bits of the row's serial number."""


@dataclasses.dataclass
class BufferOptions:
    """The arguments of these names of `HierarchicalReplayBuffer`."""

    capacity: int = 1_000_000
    eviction: str = 'fullest'
    priority_exponent: float | None = None
    directory: Path | None = None
    memory_limit: int = 0
    compression: str | None = None

    def __post_init__(self) -> None:
        self.capacity = min(check_count('capacity', self.capacity), MAX_CAPACITY)
        self.memory_limit = check_count('memory_limit', self.memory_limit, 0)
        if self.priority_exponent is not None:
            check_range('priority_exponent', self.priority_exponent)
        if self.compression is not None:
            check_choice('compression', self.compression, ('lz4',))
            lz4_block()
            if self.directory is not None and not self.memory_limit:
                raise UsageError(
                    'Compressed rows are kept in memory: set a directory or compression, not both.'
                )
