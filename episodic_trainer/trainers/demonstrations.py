"""Demonstrations for a trainer to mix into its batches."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.protocols import Predicts
from episodic_trainer.functions.chain import chain
from episodic_trainer.functions.rewrites import floor_rewards, replace_rewards, snap_actions
from episodic_trainer.replay.mixer import Interleaved, Mixing, WholeBatches


@configurable
@dataclasses.dataclass
class Demonstrations:
    """Episodes that go through the trainer's functions into a buffer of their own, and are never evicted.

    Attributes:
        episodes: The demonstrations. They are read once, when the trainer is made.
        mixing: Which rows of each batch are demonstrations: `Interleaved()` (the default), `FixedRatio(k)` or
            `WholeBatches(p)`.
        prepare: A function that rewrites each demonstration, before the trainer's own `prepare`.
        prepare_others: A function that rewrites each episode given to `add_episode`, before the trainer's own
            `prepare`.
    """

    episodes: Iterable[Episode]
    mixing: Mixing = dataclasses.field(default_factory=Interleaved)
    prepare: Callable[[Episode], Episode] | None = dataclasses.field(default=None, kw_only=True)
    prepare_others: Callable[[Episode], Episode] | None = dataclasses.field(default=None, kw_only=True)


@configurable
def sqil(episodes: Iterable[Episode]) -> Demonstrations:
    """Returns `Demonstrations` for soft Q imitation learning (SQIL).

    The rewards of the demonstration `episodes` become 1, and those of the agent's episodes become 0. The two
    kinds of row are interleaved.
    """
    ones, zeros = (functools.partial(replace_rewards, value=value) for value in (1.0, 0.0))
    return Demonstrations(episodes, Interleaved(), prepare=ones, prepare_others=zeros)


@configurable
def aquadem(
    episodes: Iterable[Episode],
    candidates: Predicts,
    *,
    probability: float = 0.25,
    min_reward: float | None = None,
    head: str | None = None,
) -> Demonstrations:
    """Returns `Demonstrations` for AQuaDem, which fill whole batches.

    Each continuous action in them is replaced by the index of the nearest learned candidate.

    Args:
        episodes: The demonstrations, with continuous actions.
        candidates: A network or predictor with an `ActionCandidates` head.
        probability: The chance that a batch consists of demonstrations.
        min_reward: If set, lower demonstration rewards are raised to it.
        head: The path of the `ActionCandidates` head, if there are several.
    """
    steps = [functools.partial(snap_actions, predictor=candidates, head=head)]
    if min_reward is not None:
        steps.append(functools.partial(floor_rewards, minimum=min_reward))
    return Demonstrations(episodes, WholeBatches(probability), prepare=chain(*steps))
