"""Measures how many Sokoban levels a run's network solves, and with how much search.

    python benchmarks/boxoban.py RUN --levels FILE --max_expansions 2000 --json

The search is `BestFirstAgent`, with the run's bindings in the gin scope 'evaluation'. Every solution is
replayed in a new environment.
"""

import argparse
import dataclasses
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

ROOT = pathlib.Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import episodic_trainer as et  # noqa: E402
from benchmarks.puzzle import CountingPredictor  # noqa: E402
from episodic_trainer.agents.symmetric import SymmetricPredictor  # noqa: E402
from episodic_trainer.core.errors import check_count  # noqa: E402
from episodic_trainer.envs.sokoban.env import SokobanEnv  # noqa: E402
from episodic_trainer.runs.saved_run import reopen_run  # noqa: E402
from episodic_trainer.support.text import open_text  # noqa: E402

SCOPE = 'evaluation'


def averaged(predictor: Any, count: int) -> SymmetricPredictor:
    """Averages a predictor over the first `count` of the board's 8 turns and mirror images."""
    heads = {head.path: 'grid' for head in predictor.signature.heads if len(head.output.shape) == 3}
    symmetries = et.square_symmetries(heads | {'policy': 'moves'}, 'grid')
    return SymmetricPredictor(predictor, [symmetries[index] for index in (5, 1, 3, 0, 2, 4, 6)[: count - 1]])


@dataclasses.dataclass
class Result:
    """What the search made of one level. `actions` is `None` if it failed."""

    expansions: int
    actions: list[int] | None

    def within(self, cap: int) -> 'Result':
        """Returns the result of the same search, had it stopped after `cap` expansions."""
        return self if self.expansions <= cap else Result(cap, None)


def search(levels: Sequence[np.ndarray], agent: Any, predictor: Any) -> list[Result]:
    """Searches each level once."""
    upcoming = iter(levels)

    class InOrder(SokobanEnv):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return super().reset(seed=seed, options={'level': next(upcoming)})

    shape = predictor.signature.input.shape[:2]
    episodes = et.iter_episodes(
        lambda: InOrder(shape=shape), agent, predictor, n_episodes=len(levels), n_envs=32, max_steps=10**6
    )
    return [
        Result(
            int(episode.transition_batch.agent_info['expansions'].sum()),
            episode.transition_batch.action.tolist() if episode.solved else None,
        )
        for episode in episodes
    ]


def replays(level: np.ndarray, actions: Sequence[int]) -> bool:
    """Says whether the actions end with every box on a goal, and no sooner."""
    env = SokobanEnv(shape=level.shape[:2])
    env.reset(options={'level': level})
    observations, _, ends, _, _ = zip(*map(env.step, actions), strict=True)
    return ends[-1] and not any(ends[:-1]) and np.array_equal(observations[-1][..., 1], level[..., 2])


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    """Expansions are over all levels, so that a failure counts with all that it used."""
    expansions = [result.expansions for result in results]
    lengths = [len(result.actions) for result in results if result.actions]
    return {
        'levels': len(results),
        'solved': len(lengths),
        'mean_expansions': statistics.fmean(expansions),
        'median_expansions': statistics.median(expansions),
        'most_expansions': max(expansions),
        'mean_length': statistics.fmean(lengths) if lengths else None,
    }


def read_shortest(path: str, n_levels: int) -> list[int]:
    """Returns the fewest moves of each level."""
    with open_text(path) as file:
        words = file.read().split()
    if len(words) != n_levels or not all(word.isdecimal() for word in words):
        raise et.UsageError(f'{path} must hold a whole number for each of the {n_levels:,} levels, in order.')
    return [*map(int, words)]


def over_shortest(results: Sequence[Result], shortest: Sequence[int]) -> dict[str, Any]:
    """Compares the moves that were taken with the fewest, summed over the solved levels."""
    pairs = [(len(result.actions), n) for result, n in zip(results, shortest, strict=False) if result.actions]
    if any(length < fewest for length, fewest in pairs):
        raise et.UsageError('A solution is shorter than --shortest allows, so that file is for other levels.')
    taken, fewest = np.sum(pairs, 0).tolist() if pairs else (0, 0)
    return {
        'mean_shortest': fewest / len(pairs) if pairs else None,
        'length_over_shortest': taken / fewest if pairs else None,
    }


def measure(args: argparse.Namespace) -> dict[str, Any]:
    limit = None if args.n_levels is None else check_count('--n_levels', args.n_levels)
    levels = list(et.read_sokoban_levels(args.levels))
    shortest, levels = args.shortest and read_shortest(args.shortest, len(levels)), levels[:limit]
    cap = check_count('--max_expansions', args.max_expansions)
    within = None if args.within is None else check_count('--within', args.within)
    if within and within > cap:
        raise et.UsageError(f'--within is {within:,}, but must be at most --max_expansions, {cap:,}.')
    _, predictor = reopen_run(args.run, args.gin_param)
    with gin.config_scope(SCOPE):
        agent = et.BestFirstAgent(max_expansions=cap)
    counted, start = CountingPredictor(predictor), time.perf_counter()
    results = search(levels, agent, averaged(counted, args.symmetries))
    seconds = time.perf_counter() - start
    for index, (level, result) in enumerate(zip(levels, results, strict=True)):
        if result.actions and not replays(level, result.actions):
            raise AssertionError(f'The solution of level {index} does not replay.')
    costs = {'symmetries': args.symmetries, 'network_rows': counted.n_rows, 'seconds': round(seconds, 1)}

    def under(cap: int) -> dict[str, Any]:
        capped = [result.within(cap) for result in results]
        lengths = over_shortest(capped, shortest) if shortest else {}
        return summarize(capped) | lengths | {'max_expansions': cap}

    return under(cap) | costs | ({'within': under(within)} if within else {})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('run', metavar='RUN', help="a run's folder")
    parser.add_argument('--levels', required=True, metavar='FILE', help='Boxoban levels: a file or a folder')
    parser.add_argument('--shortest', metavar='FILE', help="each level's fewest moves, one a line")
    parser.add_argument('--max_expansions', type=int, default=2000, metavar='N', help='for each level')
    parser.add_argument('--within', type=int, metavar='N', help='also give the figures for this lower cap')
    parser.add_argument('--n_levels', type=int, metavar='N', help='use only the first so many')
    parser.add_argument('--symmetries', type=int, default=8, choices=(1, 2, 4, 8), help='to average over')
    parser.add_argument('--gin_param', action='append', default=[], metavar='BINDING')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    args = parser.parse_args(argv)
    try:
        figures = measure(args)
    except (et.UsageError, OSError) as error:
        print(f'error: {error}', file=sys.stderr)
        return 2
    print(json.dumps(figures) if args.json else '\n'.join(f'{k:<18} {v}' for k, v in figures.items()))
    return 0


if __name__ == '__main__':
    sys.exit(main())
