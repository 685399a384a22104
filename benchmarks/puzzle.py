"""Measures how many puzzles a run's network solves, in how many moves, and with how many network rows.

    python benchmarks/puzzle.py RUN --boards FILE --json

A line of FILE is a sliding puzzle's tiles by rows, and then perhaps the fewest moves; or a cube's scramble.
The search is the run's `Experiment.evaluation_agent`. Every solution is replayed in a new environment.
"""

import argparse
import concurrent.futures
import functools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium

ROOT = pathlib.Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import episodic_trainer as et  # noqa: E402
from episodic_trainer.core.errors import check_count  # noqa: E402
from episodic_trainer.runs.saved_run import reopen_run  # noqa: E402
from episodic_trainer.support.text import open_text  # noqa: E402


class Board(NamedTuple):
    """The options with which `reset` starts there, and the fewest moves if the file gives them."""

    options: dict[str, Any]
    shortest: int | None = None


class Result(NamedTuple):
    """What the search made of one board. `actions` is `None` if it failed."""

    rows: int
    actions: list[int] | None


class CountingPredictor:
    def __init__(self, predictor: Any) -> None:
        self.signature, self._predictor, self.n_rows = predictor.signature, predictor, 0

    def predict(self, inputs: Any, masks: Any = None) -> Any:
        self.n_rows += len(inputs)
        return self._predictor.predict(inputs, masks)


def read_boards(path: str, env: Any) -> list[Board]:
    """Returns the boards of a file, each of which `env` has accepted."""
    if not hasattr(env.unwrapped, 'start_option'):
        raise et.UsageError('The run is of neither a sliding puzzle nor the cube.')
    boards, size = [], len(env.observation_space)
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                if env.unwrapped.start_option == 'scramble':
                    boards.append(Board({'scramble': line}))
                else:
                    numbers = [*map(int, line.split())]
                    shortest = numbers.pop() if len(numbers) == size + 1 else None
                    boards.append(Board({'board': numbers}, shortest))
                env.reset(options=boards[-1].options)
            except ValueError as error:
                raise et.UsageError(f'{path}, line {number}: {error}') from None
    if not boards:
        raise et.UsageError(f'{path} has no boards.')
    return boards


def search(experiment: et.Experiment, predictor: Any, board: Board) -> Result:
    """Plays one board, and replays it if it is solved."""

    def at_board() -> Any:
        env = experiment.make_env()
        env.unwrapped.start_at(board.options)
        return env

    counted = CountingPredictor(predictor)
    [episode] = et.play(at_board, experiment.evaluation_agent or et.PolicyAgent(), counted)
    actions = episode.transition_batch.action.tolist() if episode.solved else None
    if actions and not replays(experiment.make_env(), board, actions):
        raise AssertionError(f'The solution of {board.options} does not replay.')
    return Result(counted.n_rows, actions)


def replays(env: gymnasium.Env, board: Board, actions: Sequence[int]) -> bool:
    """Says whether the actions end at the goal, and no sooner."""
    goal, _ = env.reset(options={'goal': True})
    env.reset(options=board.options)
    observations, _, ends, _, _ = zip(*map(env.step, actions), strict=True)
    return ends[-1] and not any(ends[:-1]) and (observations[-1] == goal).all()


def summarize(boards: Sequence[Board], results: Sequence[Result]) -> dict[str, Any]:
    """Rows are over all boards, so that a failure counts with all that it used."""
    pairs = [(len(x.actions), board.shortest) for board, x in zip(boards, results, strict=True) if x.actions]
    figures = {
        'boards': len(boards),
        'solved': len(pairs),
        'mean_length': statistics.fmean(length for length, _ in pairs) if pairs else None,
        'mean_rows': statistics.fmean(result.rows for result in results),
        'most_rows': max(result.rows for result in results),
    }
    if pairs and None not in (board.shortest for board in boards):
        figures['mean_shortest'] = statistics.fmean(shortest for _, shortest in pairs)
        figures['solved_in_fewest'] = sum(length == shortest for length, shortest in pairs)
    return figures


def measure(args: argparse.Namespace) -> dict[str, Any]:
    limit = None if args.n_boards is None else check_count('--n_boards', args.n_boards)
    experiment, predictor = reopen_run(args.run, args.gin_param)
    boards, start = read_boards(args.boards, experiment.make_env())[:limit], time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(check_count('--threads', args.threads)) as pool:
        results = list(pool.map(functools.partial(search, experiment, predictor), boards))
    return summarize(boards, results) | {'seconds': round(time.perf_counter() - start, 1)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('run', metavar='RUN', help="a run's folder")
    parser.add_argument('--boards', required=True, metavar='FILE', help='one board a line')
    parser.add_argument('--n_boards', type=int, metavar='N', help='use only the first so many')
    parser.add_argument('--threads', type=int, default=2, metavar='N', help='boards at once')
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
