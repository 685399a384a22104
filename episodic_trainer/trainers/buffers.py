"""The buffers that a trainer can be given in place of its own."""

from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import BucketedStore, ReplayStore, missing_members, provides, require
from episodic_trainer.replay.options import BufferOptions
from episodic_trainer.replay.sources import priority_exponent_of


def check_given_buffer(buffer: Any, depth: int, asked: BufferOptions) -> BufferOptions:
    """Refuses a buffer that does not fit what the trainer was `asked`. Returns the options that it brings."""
    if missing := missing_members(buffer, ReplayStore):
        raise UsageError(
            f'replay_buffer must be a replay buffer, a ReplayService or another ReplayStore, but it is '
            f'{buffer!r:.80}, which lacks {", ".join(missing)}. In gin: @ReplayService().'
        )
    if depth:
        require(buffer, BucketedStore, 'replay_buffer_sampling_hierarchy')
    if provides(buffer, BucketedStore) and buffer.hierarchy_depth != depth:
        raise UsageError(
            f'The replay_buffer has a hierarchy_depth of {buffer.hierarchy_depth}, but '
            f'replay_buffer_sampling_hierarchy names {depth} levels. Make the two equal.'
        )
    brought = BufferOptions(buffer.capacity, priority_exponent=priority_exponent_of(buffer))
    for name, default in vars(BufferOptions()).items():
        value = vars(asked)[name]
        if value not in (default, vars(brought)[name]):
            argument = name if name == 'priority_exponent' else f'replay_buffer_{name}'
            raise UsageError(
                f'{argument}={value!r} is for a buffer that the trainer makes, but it was given a '
                f'replay_buffer. Leave it at {default!r}, and give {name} to the {type(buffer).__name__} '
                'instead.'
            )
    return brought
