"""What it takes to act on a network outside its run, beyond the shapes of its tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Interface:
    """Plain data that a signature carries into checkpoints and exports, for `load_policy`.

    Attributes:
        actions: The action space, as `space_to_data` gives it; `None` if it is not known.
        words: The word of each discrete action, if a table had words for them.
        head: The head that the run's agent played, where that was chosen.
        is_estimate: Whether its only head was trained on something other than actions.
        own_input: The name of a function that made the input out of more or other than the observation.
        own_prepare: That of a function of the user's that rewrote stored episodes before that.
        unit_pictures: Whether those of its pictures that are floats went from 0 to 1.
    """

    actions: dict[str, Any] | None = None
    words: Sequence[str] = ()
    head: str | None = None
    is_estimate: bool = False
    own_input: str = ''
    own_prepare: str = ''
    unit_pictures: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, 'words', tuple(self.words))
