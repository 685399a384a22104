"""Playing many episodes at once, so that their questions to the network share one call."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.agents.search.search_tree import SearchTree, tree_of
from episodic_trainer.agents.search.tree import tree_search_of
from episodic_trainer.collection.array_play import ArrayPlay, can_play_arrays
from episodic_trainer.collection.requests import Answerer
from episodic_trainer.collection.rollout import Job, Recorder, ask
from episodic_trainer.config.registry import configurable
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, check_count, check_range
from episodic_trainer.core.protocols import (
    Agent,
    Decision,
    MakesEpisodes,
    Metrics,
    Predicts,
    Request,
    provides,
)
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.envs.make import make_env

EnvFn: TypeAlias = Callable[[], Any]
Observer: TypeAlias = Callable[[Episode], Any]


@configurable
def play(
    env_fn: EnvFn | str,
    agent: Agent,
    predictor: Predicts | dict[str, Predicts] | None = None,
    *,
    seed: int = 0,
    n_episodes: int = 1,
    n_envs: int = 16,
    solved_threshold: float | None = None,
    max_steps: int | None = None,
    random_opening: int = 0,
    observers: Sequence[Observer] = (),
) -> list[Episode]:
    """Plays episodes and returns them. Episode i's randomness depends on `seed` and i alone.

    Args:
        env_fn: A function that returns a new Gymnasium environment each time it is called, or an
            environment's id.
        agent: The agent that chooses the actions.
        predictor: The predictor or network that answers the agent's requests, or a dict of them in which the
            agent's own is named 'agent'. With `None`, the built-in agents act as with a zero-initialised
            network.
        seed: The seed of the environments and the agent.
        n_episodes: How many episodes to play.
        n_envs: How many episodes to play at once, and so how many requests share a call of `predictor`.
        solved_threshold: The return from which an episode counts as solved; by default the environment's
            `reward_threshold`. A 'solved' or 'is_success' in the last step's info takes precedence over both.
        max_steps: Episodes are truncated after this many steps. With neither this nor a time limit, they are
            cut off after 100,000 steps, with a warning.
        random_opening: Each episode begins after a random number of random legal moves, from 0 up to this.
            They are not recorded, and neither are their rewards. It needs `Discrete` actions.
        observers: Functions that are called with every episode, in order.
    """
    episodes = iter_episodes(
        env_fn,
        agent,
        predictor,
        seed=seed,
        n_episodes=check_count('n_episodes', n_episodes),
        n_steps=None,
        first_episode=0,
        n_envs=n_envs,
        solved_threshold=solved_threshold,
        max_steps=max_steps,
        random_opening=random_opening,
        observers=observers,
    )
    return list(episodes)


@configurable
def iter_episodes(
    env_fn: EnvFn | str,
    agent: Agent,
    predictor: Predicts | dict[str, Predicts] | None = None,
    *,
    seed: int = 0,
    n_episodes: int | None = None,
    n_steps: int | None = None,
    first_episode: int = 0,
    n_envs: int = 16,
    solved_threshold: float | None = None,
    max_steps: int | None = None,
    default_max_steps: int | None = None,
    random_opening: int = 0,
    observers: Sequence[Observer] = (),
) -> Generator[Episode, None, None]:
    """Yields the episodes of `play` lazily, and without end unless `n_episodes` or `n_steps` is set.

    They come in the order in which they began, so stopping early does not favour short ones. Closing the
    generator closes the environments.

    Args:
        env_fn: A function that returns a new Gymnasium environment each time it is called, or an
            environment's id.
        agent: The agent that chooses the actions.
        predictor: The predictor or network that answers the agent's requests, or a dict of them in which the
            agent's own is named 'agent'. With `None`, the built-in agents act as with a zero-initialised
            network.
        seed: The seed of the environments and the agent. Episode i's randomness depends on it and i alone.
        n_episodes: The most episodes to play; `None` for no limit.
        n_steps: Once the yielded episodes have this many steps, no more begin. Those that have begun are
            played to their end.
        first_episode: The number i of the first episode, to continue a seed's episodes from there.
        n_envs: How many episodes to play at once, and so how many requests share a call of `predictor`.
        solved_threshold: The return from which an episode counts as solved; by default the environment's
            `reward_threshold`. A 'solved' or 'is_success' in the last step's info takes precedence over both.
        max_steps: Episodes are truncated after this many steps. With neither this nor a time limit, they are
            cut off after 100,000 steps, with a warning.
        default_max_steps: Used in place of `max_steps` if that is not set and the environment has no time
            limit.
        random_opening: Each episode begins after a random number of random legal moves, from 0 up to this.
            They are not recorded, and neither are their rewards. It needs `Discrete` actions.
        observers: Functions that are called with every episode, in order.
    """
    # This is no generator itself, so that mistakes show at once and not at the first episode.
    env_fn, agent = check_env_fn(env_fn), check_agent(agent, 'agent')
    if not isinstance(observers, list | tuple) or not all(map(callable, observers)):
        raise UsageError(f'observers must be a list of functions of an episode, but it is {observers!r:.80}.')
    if solved_threshold is not None:
        solved_threshold = check_range('solved_threshold', solved_threshold, low=-np.inf)
    if max_steps is not None:
        max_steps = check_count('max_steps', max_steps)
    if default_max_steps is not None:
        default_max_steps = check_count('default_max_steps', default_max_steps)
    seed = check_count('seed', seed, minimum=0)
    first = check_count('first_episode', first_episode, 0)
    numbers = range(first, 2**62 if n_episodes is None else first + check_count('n_episodes', n_episodes))
    indices: Iterable[int] = numbers
    if n_steps is not None:
        budget = _Budget(check_count('n_steps', n_steps))
        indices, observers = itertools.takewhile(lambda _: budget.n_steps > 0, indices), [*observers, budget]
    jobs = (Job(np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))) for index in indices)
    random_opening = check_count('random_opening', random_opening, minimum=0)
    if provides(agent, MakesEpisodes):
        if random_opening:
            raise UsageError(f'{type(agent).__name__} chooses where episodes begin. Use no random_opening.')
        return _made(
            env_fn, lambda env: agent.make_episodes(env, seed, numbers, max_steps), indices, observers
        )
    recorders = new_recorders(env_fn, solved_threshold, max_steps, default_max_steps, random_opening)
    return interleave(recorders, agent, Answerer(predictor), jobs, check_count('n_envs', n_envs), observers)


def _made(
    env_fn: EnvFn,
    make: Callable[[Any], Iterable[Episode]],
    indices: Iterable[int],
    observers: Sequence[Observer],
) -> Generator[Episode, None, None]:
    with contextlib.closing(new_recorders(env_fn)) as recorders:
        for _, episode in zip(indices, make(next(recorders).env), strict=False):
            for observer in observers:
                observer(episode)
            yield episode


@dataclasses.dataclass
class _Budget:
    """An observer that counts steps down."""

    n_steps: int

    def __call__(self, episode: Episode) -> None:
        self.n_steps -= len(episode)


@configurable
def summarize(episodes: Iterable[Episode]) -> Metrics:
    """Returns the statistics of one or more `episodes`, as a dict.

    They are 'return_mean', 'return_std', 'return_min', 'return_max', 'length_mean', 'n_episodes' and,
    if every episode says whether it is solved, 'solved_rate'.
    """
    rows = [(episode.return_, len(episode), episode.solved) for episode in episodes]
    if not rows:
        raise UsageError('There are no episodes to summarize.')
    returns, lengths, solved = zip(*rows, strict=True)
    return {
        'return_mean': float(np.mean(returns)),
        'return_std': float(np.std(returns)),
        'return_min': float(min(returns)),
        'return_max': float(max(returns)),
        'length_mean': float(np.mean(lengths)),
        **({} if None in solved else {'solved_rate': float(np.mean(solved))}),
        'n_episodes': len(rows),
    }


@configurable
def decide(
    agent: Agent,
    env: Any,
    observation: PyTree,
    info: dict[str, Any],
    predictor: Predicts | dict[str, Predicts] | None = None,
    *,
    seed: int = 0,
) -> Decision:
    """Returns one `(action, agent_info)`, for a loop of your own. The agent remembers nothing between calls.

    Args:
        agent: The agent that chooses the action.
        env: The environment. It is left as it is, since planners step only copies of it.
        observation: The observation from its latest `reset` or `step`.
        info: The dict that came with that observation.
        predictor: The predictor or network that answers the agent's requests, or a dict of them in which the
            agent's own is named 'agent'. With `None`, the built-in agents act as with a zero-initialised
            network.
        seed: The seed of the agent's randomness.
    """
    answerer, rng = Answerer(predictor), np.random.default_rng(check_count('seed', seed, 0))
    situation = answerer.situation(env, observation, info, rng, {})
    return answerer.finish(ask(check_agent(agent, 'agent'), situation))


@configurable
def search_tree(
    agent: Agent,
    env: Any,
    observation: PyTree,
    info: dict[str, Any],
    predictor: Predicts | dict[str, Predicts] | None = None,
    *,
    seed: int = 0,
) -> SearchTree:
    """Runs one search as `decide` does, and returns its whole tree.

    Args:
        agent: A `PUCTAgent` or a `GumbelAgent`.
        env: The environment. It is left as it is, since planners step only copies of it.
        observation: The observation from its latest `reset` or `step`.
        info: The dict that came with that observation.
        predictor: The predictor or network that answers the agent's requests, or a dict of them in which the
            agent's own is named 'agent'. With `None`, the built-in agents act as with a zero-initialised
            network.
        seed: The seed of the agent's randomness.
    """
    search, answerer = tree_search_of(check_agent(agent, 'agent')), Answerer(predictor)
    if search is None:
        raise UsageError(f'search_tree needs a PUCTAgent or a GumbelAgent, but it was given {agent!r:.80}.')
    rng = np.random.default_rng(check_count('seed', seed, 0))
    situation = answerer.situation(env, observation, info, rng, {})
    (decision,), finished = answerer.finish(search.search_together([situation], answerer.oracle(search)))
    return tree_of(finished, decision)


def check_env_fn(env_fn: EnvFn | str) -> EnvFn:
    """Returns a function that makes the environment."""
    if isinstance(env_fn, str):
        return functools.partial(make_env, env_fn)
    if not callable(env_fn):
        raise UsageError(
            f'env_fn must be an id or a function that makes an environment, but it is {env_fn!r:.80}. '
            'In gin, write @make_env without parentheses.'
        )
    return env_fn


def check_agent(agent: Agent, name: str) -> Agent:
    """Returns `agent`, which must be one."""
    if isinstance(agent, type) or not hasattr(agent, 'act'):
        raise UsageError(
            f'{name} must be an object with an act method, such as PolicyAgent(), but it is {agent!r:.80}. '
            'In gin, write @PolicyAgent() with parentheses.'
        )
    return agent


def new_recorders(
    env_fn: EnvFn,
    solved_threshold: float | None = None,
    max_steps: int | None = None,
    default_max_steps: int | None = None,
    random_opening: int = 0,
) -> Generator[Recorder, None, None]:
    """Yields a recorder of a new environment whenever asked. Closing it closes all the environments."""
    made: set[int] = set()
    with contextlib.ExitStack() as stack:
        while True:
            env = env_fn()
            identity = id(getattr(env, 'unwrapped', env))
            if identity in made:
                raise UsageError(
                    'env_fn returned the same environment twice, so episodes would overwrite each other. '
                    'Make a new one in each call, or set n_envs=1.'
                )
            made.add(identity)
            if hasattr(env, 'close'):
                stack.callback(env.close)
            yield Recorder(env, solved_threshold, max_steps, default_max_steps, random_opening)


def interleave(
    recorders: Generator[Recorder, None, None],
    agent: Agent,
    answerer: Answerer,
    jobs: Iterable[Job],
    n_envs: int,
    observers: Sequence[Observer] = (),
) -> Generator[Episode, None, None]:
    """Plays an episode for each of `jobs`, up to `n_envs` at once, and yields them in order."""
    finished: dict[int, Episode] = {}
    n_yielded = 0
    with contextlib.closing(recorders):
        for index, episode in _as_they_end(recorders, agent, answerer, enumerate(jobs), n_envs):
            finished[index] = episode
            while n_yielded in finished:
                episode = finished.pop(n_yielded)
                n_yielded += 1
                for observer in observers:
                    observer(episode)
                yield episode
                answerer.forget()  # The caller may have trained the network.


def _as_they_end(
    recorders: Iterator[Recorder],
    agent: Agent,
    answerer: Answerer,
    jobs: Iterator[tuple[int, Job]],
    n_envs: int,
) -> Iterator[tuple[int, Episode]]:
    idle, search = [], tree_search_of(agent)
    if search is not None and (first := [*itertools.islice(jobs, n_envs)]):
        idle, jobs = [next(recorders)], itertools.chain(first, jobs)
        remembers = search.holds_moves or (answerer.signature is not None and answerer.signature.is_recurrent)
        if not (first[0][1].actions or remembers) and can_play_arrays(idle[0], search):
            yield from ArrayPlay(idle[0], search, answerer, len(first)).episodes(jobs)
            return
    running: dict[int, tuple[Generator[Request, PyTree, Episode], Recorder]] = {}
    requests: dict[int, Request] = {}
    while True:
        answers: Iterable[tuple[int, PyTree]]
        if len(running) < n_envs and (start := next(jobs, None)):
            index, job = start
            recorder = idle.pop() if idle else next(recorders)
            running[index] = recorder.record(agent, answerer, job), recorder
            answers = [(index, None)]
        elif running:
            answers = zip(list(requests), answerer.answer(list(requests.values())), strict=True)
        else:
            return
        ended = []
        for index, answer in answers:
            try:
                requests[index] = running[index][0].send(answer)
            except StopIteration as stop:
                ended.append((index, stop.value))
                idle.append(running.pop(index)[1])
                requests.pop(index, None)
        yield from ended
