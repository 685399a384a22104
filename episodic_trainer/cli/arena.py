"""`arena`: plays runs, checkpoints and plain agents against each other, and rates them."""

import argparse
import json
import math
import os
import pathlib
import re
import warnings
from typing import Any

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.search.puct import PUCTAgent
from episodic_trainer.cli.env_flag import in_named_env
from episodic_trainer.cli.flags import given_flags
from episodic_trainer.cli.parser import PLAYER_FORMS
from episodic_trainer.cli.tables import table
from episodic_trainer.collection.arena import play_arena
from episodic_trainer.collection.matches import Contestant
from episodic_trainer.config.files import load_config
from episodic_trainer.core.errors import UsageError, check_choice, check_count, counted, suggestion
from episodic_trainer.envs.make import close_env
from episodic_trainer.envs.variables import digest, env_name, space_text
from episodic_trainer.runs.experiment import Experiment
from episodic_trainer.runs.folder.checkpoints import Checkpoints, epoch_of
from episodic_trainer.runs.saved_run import saved_run_agent
from episodic_trainer.support.imports import tqdm

_PLAYER = re.compile(r'(.+?)(?::(best|latest|\d+))?(?:@(\d+))?', re.DOTALL)


def main(args: argparse.Namespace) -> None:
    if len(args.players) < 2:
        raise UsageError('An arena needs two or more players. Add another, such as random or search@100.')
    for flag, least in {'n_games': 1, 'n_simulations': 0, 'random_opening': 0, 'seed': 0}.items():
        if getattr(args, flag) is not None:
            check_count(f'--{flag}', getattr(args, flag), least)
    entries = {_unique(args.players, index): _Entry(text, args) for index, text in enumerate(args.players)}
    if args.anchor is not None:
        check_choice('--anchor', args.anchor, entries)
    players, experiment = _load(entries, args)
    with tqdm.tqdm(total=math.comb(len(players), 2), unit=' matches', leave=False, disable=None) as bar:
        result = play_arena(
            experiment.make_env,
            players,
            default_max_steps=experiment.max_steps,
            on_match=lambda _: bar.update(),
            **given_flags(args, 'n_games', 'random_opening', 'anchor', 'seed'),
        )
    print(json.dumps(result) if args.json else _describe(result))
    if few := [each for each in result['matches'] if each['independent_games'] < each['games'] / 4]:
        warnings.warn(
            f'{few[0]["player"]} and {few[0]["opponent"]} mostly repeated the same games, and the intervals '
            'count each once. Raise --random_opening for more variety.',
            stacklevel=1,
        )


def _unique(texts: list[str], index: int) -> str:
    n_before = texts[:index].count(texts[index])
    return f'{texts[index]} ({n_before + 1})' if n_before else texts[index]


class _Entry:
    """A player as the command line names it. Making one loads nothing, so that a slip shows at once."""

    def __init__(self, text: str, args: argparse.Namespace) -> None:
        self.source: str
        parts = None if os.path.exists(text) else _PLAYER.fullmatch(text)
        self.source, which, count = parts.groups() if parts else (text, None, None)
        self._args, self._n_simulations = args, args.n_simulations if count is None else int(count)
        self.is_run = not (self.source in ('random', 'search') or self.source.startswith('@'))
        if not self.is_run:
            if which or (count and self.source != 'search'):
                raise UsageError(
                    f'{self.source} has no {"epochs" if which else "@N"}. A player is {PLAYER_FORMS}.'
                )
            if self.source == 'search' and not self._n_simulations:
                raise UsageError('search needs one simulation or more for each move, as in search@100.')
        elif not os.path.exists(self.source) and not self.source.endswith('.ckpt'):
            hint = suggestion(self.source, ['random', 'search'])
            raise UsageError(f"There is no run or agent '{text}'.{hint} A player is {PLAYER_FORMS}.")
        elif which and which.isdigit():
            self.source = _checkpoint(self.source, int(which))
        self._best = which == 'best' or (args.best and not which and os.path.isdir(self.source))

    def load(self) -> tuple[Contestant, Experiment | None]:
        """Loads the player's config in place of any other. A run comes with its experiment."""
        bindings = self._args.gin_param
        if self.is_run:
            saved = saved_run_agent(self.source, self._n_simulations, best=self._best, bindings=bindings)
            experiment = in_named_env(self._args, saved.experiment, saved.predictor)
            return Contestant(saved.agent, saved.predictor), experiment
        if self.source.startswith('@'):
            reference = self.source.removesuffix('()') + '()'
            load_config(self._args.gin_file, [*bindings, f'Experiment.agent = {reference}'], inherit=False)
            agent: Any = Experiment().agent
            return Contestant(agent), None
        load_config((), bindings, inherit=False)
        agent = RandomAgent() if self.source == 'random' else PUCTAgent().for_play(self._n_simulations)
        return Contestant(agent), None


def _checkpoint(run: str, epoch: int) -> str:
    checkpoints = Checkpoints(pathlib.Path(run))
    files = {epoch_of(each): each for each in (*checkpoints.files('best'), *checkpoints.files())}
    if epoch not in files:
        raise UsageError(
            f'{run} has checkpoints of the epochs {sorted(files)}, but not of {epoch}. Run.keep_checkpoints '
            'says how many a run keeps.'
        )
    return str(files[epoch])


def _load(entries: dict[str, _Entry], args: argparse.Namespace) -> tuple[dict[str, Contestant], Experiment]:
    """Returns the players and the game's experiment. That is the first run's, whose config stays loaded."""
    players, games, experiment = {}, {}, None
    runs_first = sorted(entries, key=lambda name: not entries[name].is_run)
    for name in reversed(runs_first):
        players[name], experiment = entries[name].load()
        if experiment is not None:
            games[name] = _describe_game(experiment)
    if experiment is None:
        load_config(args.gin_file, args.gin_param, inherit=False)
        experiment = in_named_env(args, Experiment(), None)
        if experiment.env is None:
            raise UsageError(
                'No player is a run, so name the game with --env, or a config for it: --gin_file tic_tac_toe.'
            )
    else:
        _check_same_game(dict(reversed(games.items())))
    return {name: players[name] for name in entries}, experiment


def _describe_game(experiment: Experiment) -> tuple[str, Any, Any]:
    """Returns a game in words, its spaces, and how some random games go, if a seed decides that."""
    env = experiment.make_env()
    close_env(env)
    courses = []
    for _ in range(2):
        games = experiment.play(RandomAgent(), None, 0, n_episodes=32, max_steps=200, observers=())
        steps = [game.transition_batch for game in games]
        courses.append([digest([x.observation, x.action, x.reward, x.agent_info]) for x in steps])
    spaces = env.observation_space, env.action_space
    words = f'{env_name(env)}, with {" and ".join(map(space_text, spaces))}'
    return words, spaces, courses[0] if courses[0] == courses[1] else None


def _check_same_game(games: dict[str, tuple[str, Any, Any]]) -> None:
    (first, (words, *facts)), *others = games.items()
    for name, (other_words, *other_facts) in others:
        if other_facts != facts:
            other = other_words if other_words != words else 'one in which the same moves have other results'
            raise UsageError(
                f'The players must share a game, but {first} plays {words}, and {name} plays {other}. '
                'Compare the bindings of the environment in their config.gin.'
            )


def _describe(result: dict[str, Any]) -> str:
    players, matches = result['players'], result['matches']
    ratings = [
        (
            f'{rank} {each["name"]}',
            f'{round(each["elo"]):d}',
            'anchor' if each['name'] == result['anchor'] else f'{each["low"]:.0f} to {each["high"]:.0f}',
            '' if each['lead'] is None else f'{each["lead"]:.0f} ± {each["lead_margin"]:.0f}',
            f'{each["score"]:.0%}',
        )
        for rank, each in enumerate(players, 1)
    ]
    cells = {}
    for each in matches:
        cells[each['player'], each['opponent']] = '{won}-{drawn}-{lost}'.format(**each)
        cells[each['opponent'], each['player']] = '{lost}-{drawn}-{won}'.format(**each)
    cross = [
        (label, *(cells.get((row['name'], column['name']), '·') for column in players))
        for (label, *_), row in zip(ratings, players, strict=True)
    ]
    n_games, worth = (sum(each[key] for each in matches) for key in ('games', 'independent_games'))
    moves = result['random_opening']
    opening = f'after up to {counted(moves, "random move")}' if moves else 'with no random opening'
    caution = f'\nSince games repeat or share an opening, the {n_games:,} count as {worth:,.0f}.'
    caution = caution if round(worth) < n_games else ''
    return '\n\n'.join(
        [
            table(('Player', 'Elo', '95% interval', 'Over the next', 'Score'), ratings),
            table(('Won-drawn-lost against', *(str(rank + 1) for rank in range(len(players)))), cross),
            f'The anchor has 0. Each pair played {counted(matches[0]["games"], "game")}, {opening}.{caution}',
        ]
    )
