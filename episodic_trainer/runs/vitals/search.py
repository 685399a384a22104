"""What a search adds to its network: how far it moves the policy, and whether that pays."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from episodic_trainer.agents import choices
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.agents.search.best_first import BestFirstAgent
from episodic_trainer.agents.search.shooting import ShootingAgent
from episodic_trainer.collection.matches import Contestant, game_score, play_seats
from episodic_trainer.core.episodes import Episode, Transition
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import ValueKind
from episodic_trainer.core.protocols import Agent, Metrics, Predicts
from episodic_trainer.core.signatures import flatten_numbers
from episodic_trainer.runs.vitals import measures
from episodic_trainer.runs.vitals.record import SearchTrial
from episodic_trainer.support.seeds import seeded_globals

_RANDOM_OPENING = 4  # Without one, two agents that never explore would play the same game every time.
_MAX_STEPS = 1000  # Where nothing else ends an episode, in which a greedy network may go round in circles.


class Plays(Protocol):
    """What is needed of an `Experiment`."""

    agent: Agent | None
    evaluation_agent: Agent | None
    max_steps: int | None
    n_envs: int

    @property
    def make_env(self) -> Callable[[], Any]: ...

    def play(self, agent: Agent | None, predictor: Any, seed: int, **options: Any) -> Iterator[Episode]: ...


def is_game(episode: Episode) -> bool:
    return len(np.unique(episode.transition_batch.agent_info.get('player', ()))) > 1


def unwrapped(agent: Any) -> Any:
    """Returns the agent whose `act` this one hands out, as a scheduled agent does."""
    return getattr(getattr(agent, 'act', None), '__self__', agent)


def search_of(experiment: Plays) -> Any:
    """Returns the search that an experiment evaluates or collects with, or `None`."""
    agents = map(unwrapped, (experiment.evaluation_agent, experiment.agent))
    searches = (x for x in agents if hasattr(x, 'for_play') or isinstance(x, ShootingAgent | BestFirstAgent))
    return next(searches, None)


def search_shift(predictor: Predicts, steps: Transition) -> Metrics:
    """Compares what a search recorded on some steps with what the network alone makes of them."""
    signature, info = predictor.signature, steps.agent_info
    name = next((each for each in ('policy', 'qualities') if each in signature.output_structure.paths), None)
    if name is None or not {'action_histogram', 'legal_actions'} <= info.keys():
        return {}
    policy, legal, inputs = info['action_histogram'], info['legal_actions'], signature.input_structure
    heads = signature.output_structure
    masks = heads.flatten(choices.head_masks(signature, legal[0]) or heads.unflatten([None] * len(heads)))
    outputs = predictor.predict(
        inputs.unflatten(flatten_numbers(inputs, steps.observation, 'The observation')),
        heads.unflatten([None if mask is None else legal for mask in masks]),
    )
    scores = np.where(legal, outputs[name].astype(float), -np.inf)
    shift = {'search_changes': float(measures.disagreement(policy, scores).mean())}
    if name == 'policy':
        are_logits = isinstance(
            choices.guess_kind(choices.find_head(signature, name, 'A search'), None), ValueKind
        )
        prior = measures.among(measures.softmax(scores) if are_logits else scores, legal)
        shift['search_kl'] = float(measures.divergence(policy, prior).mean())
    return shift


def try_search(experiment: Plays, predictor: Any, epoch: int, n_episodes: int, seed: int) -> SearchTrial:
    """Plays a network alone and with its search, without exploring: on the same seeds, or head to head."""
    search = search_of(experiment)
    if search is None:
        raise UsageError(
            'This run has no search to compare its network with. Use evaluate to play the network.'
        )
    name, alone = type(search).__name__, PolicyAgent(head=None, temperature=0.0, epsilon=0.0)
    search = search.for_play() if hasattr(search, 'for_play') else search
    options: dict[str, Any] = {'n_episodes': n_episodes, 'default_max_steps': _MAX_STEPS, 'observers': ()}
    options |= {'max_steps': experiment.max_steps, 'n_envs': experiment.n_envs}
    with seeded_globals(seed):
        episodes = list(experiment.play(alone, predictor, seed, **options))
        if any(map(is_game, episodes)):
            sides = Contestant(search, predictor), Contestant(alone, predictor)
            opening = _RANDOM_OPENING if episodes[0].action_space_size else 0
            games = play_seats(
                experiment.make_env, *sides, seed=seed, random_opening=opening, whole_rounds=True, **options
            )
            return SearchTrial(epoch, name, [*map(game_score, games)], [])
        returns = [float(each.return_ or 0) for each in experiment.play(search, predictor, seed, **options)]
    return SearchTrial(epoch, name, returns, [float(each.return_ or 0) for each in episodes])
