"""Episodes for these tests, and the slow loops that the vectorised functions are held to."""

import math

import numpy as np
from hypothesis import strategies as st

from episodic_trainer.core.episodes import Episode


def numbered(rewards, *, final=True, first=0, **options):
    """An episode whose observations count up from `first`, and whose actions count up from 100."""
    length = len(rewards)
    return Episode.from_arrays(first + np.arange(length + final), 100 + np.arange(length), rewards, **options)


def random_episode(length, seed, terminated, final, two_players, own_discounts, recorded):
    rng = np.random.default_rng(seed)

    def info(*shape):
        entries = {'value': rng.normal(size=shape), 'legal_actions': rng.random((*shape, 5)) < 0.5}
        return entries | ({'player': rng.choice([-1, 1], shape)} if two_players else {})

    last = info() | {'action': 100 + length}
    return numbered(
        rng.normal(size=length),
        final=final,
        terminated=terminated,
        agent_info=info(length),
        discount=rng.choice([0, 1e-30, 0.5, 1, 1, 1], length) if own_discounts else None,
        final_agent_info={key: value for key, value in last.items() if key in recorded},
    )


FINAL_KEYS = frozenset({'value', 'player', 'legal_actions', 'action'})

episodes = st.builds(
    random_episode,
    length=st.integers(1, 25),
    seed=st.integers(0, 1000),
    terminated=st.booleans(),
    final=st.booleans(),
    two_players=st.booleans(),
    own_discounts=st.booleans(),
    recorded=st.sets(st.sampled_from(sorted(FINAL_KEYS)), max_size=2).map(FINAL_KEYS.difference),
)
fractions = st.sampled_from([0.0, 0.5, 0.9, 1.0])


def reach(episode, *keys):
    """The last time from which a value can be taken, given what is needed of the final observation."""
    keys += ('player',) if 'player' in episode.transition_batch.agent_info else ()
    complete = episode.terminated or all(key in episode.final_agent_info for key in keys)
    return len(episode) - (not complete)


def at(episode, key, time):
    """What the agent recorded at `time`, which may be that of the final observation."""
    if time < len(episode):
        return episode.transition_batch.agent_info[key][time]
    return episode.final_agent_info.get(key, 0)


def slow_window(episode, start, end, discount):
    """The rewards from `start` up to `end`, and the factor on a value there, from the side of `start`."""
    steps = episode.transition_batch

    def side(time):
        same = 'player' not in steps.agent_info or at(episode, 'player', time) == at(episode, 'player', start)
        return 1 if same else -1

    total, factor = 0.0, 1.0
    for time in range(start, end):
        total += factor * side(time) * steps.reward[time]
        factor *= (
            0 if steps.done[time] else discount * (1 if steps.discount is None else steps.discount[time])
        )
    return total, factor * side(end)


def slow_n_step_return(episode, start, n, discount):
    end = min(start + n, reach(episode, 'value'))
    total, factor = slow_window(episode, start, end, discount)
    return total + factor * at(episode, 'value', end)


def slow_vtrace(rewards, discounts, values, ratios, max_rho=1.0, max_c=1.0):
    """Sums the definition term by term, for one sequence of n steps with n + 1 values."""
    n = len(rewards)
    rhos = [min(max_rho, ratio) for ratio in ratios]
    deltas = [rhos[t] * (rewards[t] + discounts[t] * values[t + 1] - values[t]) for t in range(n)]

    def trace(s, t):
        return math.prod(discounts[i] * min(max_c, ratios[i]) for i in range(s, t))

    targets = [values[s] + sum(trace(s, t) * deltas[t] for t in range(s, n)) for s in range(n + 1)]
    return targets[:n], [rhos[s] * (rewards[s] + discounts[s] * targets[s + 1] - values[s]) for s in range(n)]
