"""The buffers that a trainer can be given in place of its own."""

from typing import Any, TypeAlias

from episodic_trainer.core.errors import UsageError
from episodic_trainer.replay.buffer import HierarchicalReplayBuffer
from episodic_trainer.replay.service.client import ReplayService

Buffer: TypeAlias = HierarchicalReplayBuffer | ReplayService


def check_given_buffer(buffer: Any, depth: int, **options: tuple[Any, Any]) -> None:
    """Refuses a buffer that does not fit the trainer's `options`, each a value and its default."""
    if not isinstance(buffer, Buffer):
        raise UsageError(
            f'replay_buffer must be a replay buffer or a ReplayService, but it is {buffer!r:.80}. In gin: '
            '@ReplayService().'
        )
    if buffer.hierarchy_depth != depth:
        raise UsageError(
            f'The replay_buffer has a hierarchy_depth of {buffer.hierarchy_depth}, but '
            f'replay_buffer_sampling_hierarchy names {depth} levels. Make the two equal.'
        )
    for name, (value, default) in options.items():
        own = name.removeprefix('replay_buffer_')
        if value not in (default, getattr(buffer, own, default)):
            raise UsageError(
                f'{name}={value!r} is for a buffer that the trainer makes, but it was given a replay_buffer. '
                f'Leave it at {default!r}, and give {own} to the {type(buffer).__name__} instead.'
            )
