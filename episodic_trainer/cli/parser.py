"""Every command's flags and help.

bin/environment.py runs this before anything is installed, so all that it imports must need only Python.
"""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from episodic_trainer.config.shipped import shipped_configs
from episodic_trainer.core.choices import ENV_FORMS, EXPORT_FORMATS, PRECISIONS, WRITERS
from episodic_trainer.core.errors import suggestion
from episodic_trainer.version import __version__

PLAYER_FORMS = (
    'a run, RUN:best, RUN:latest, RUN:EPOCH or a checkpoint, each with @N for N simulations (@0 is the '
    "network alone); random; search@N, which has no network; or a gin reference such as '@MyAgent()'"
)
_SIDES = ('first', 'second', 'third', 'fourth')


class Default(int):
    """A number that the user has not given."""


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Takes `--output-dir` for `--output_dir`, and answers an unknown flag with its command's usage."""
    spelt = [re.sub(r'^--\w[\w-]*', lambda flag: '--' + flag[0][2:].replace('-', '_'), x) for x in arguments]
    args, unknown = make_parser().parse_known_args(spelt)
    if unknown:
        flags = re.findall(r'--\w+', args.parser.format_usage())
        hint = suggestion(unknown[0].partition('=')[0], flags) if unknown[0].startswith('-') else ''
        advice = " Any other setting is a binding: --gin_param 'Name.parameter = value'."
        args.parser.error(f'unrecognized arguments: {" ".join(unknown)}.{hint or advice}')
    return args


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('episodic-trainer', description='Trains Keras networks from episodes.')
    parser.add_argument('--version', action='version', version=f'%(prog)s {__version__}')
    commands = parser.add_subparsers(title='commands', dest='command', metavar='COMMAND', required=True)
    for name, (add_arguments, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(parser=command)
        add_arguments(command)
        command.add_argument(
            '--gin_param',
            action='extend',
            nargs=1,
            default=[],
            metavar='BINDING',
            help="one gin binding, such as 'SupervisedTrainer.batch_size=128'; may be repeated",
        )
    return parser


def _train(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'With --env alone, it tries the environment, chooses how to learn it, and goes on for --minutes or '
        'until it no longer improves. With --data alone, it clones the behaviour in the data. With neither, '
        'and no config, it trains cartpole. The same command on the same folder resumes. Shipped configs: '
        f'{", ".join(train_configs())}.'
    )
    _add_run_arguments(
        parser,
        minutes='end by M minutes from the start, with the run saved and ready to resume',
        workers='processes that play episodes (default: none, so this one does)',
    )
    parser.add_argument(
        '--init_from',
        metavar='RUN',
        help='start from the matching weights of a run or a checkpoint',
    )
    parser.add_argument(
        '--freeze',
        action='append',
        metavar='PATTERN',
        help="with --init_from, layers not to train, such as hidden or 'hidden/dense_1'; may be repeated",
    )


def _sweep(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'The flags and bindings hold for every trial, and --seed is the first of the seeds. The same '
        f'command on the same folder resumes. Shipped sweeps: {shipped_sweeps()}.'
    )
    _add_run_arguments(
        parser,
        minutes='the time for each trial',
        workers='trials at once (default: one a core, or as many as fit on the cluster)',
    )


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='RUN|SWEEP', help='the folder of a run or a sweep, finished or not')
    parser.add_argument('--output', metavar='FILE', help='the page (default: report.html in that folder)')
    parser.add_argument(
        '--json', action='store_true', help='print the facts as one JSON object; a page then needs --output'
    )


def _diagnose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', metavar='RUN', help='the folder of a run, finished or not')
    _add_number(
        parser, '--play', 'first play so many episodes with and without the search; this loads the config'
    )
    _add_number(parser, '--seed', 'of those episodes', 0)
    parser.add_argument('--json', action='store_true', help='print one JSON object')


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', metavar='RUN|CHECKPOINT', help="a run's folder, or any checkpoint")
    parser.add_argument(
        '--format', choices=list(EXPORT_FORMATS), help="what to write (default: by --output's suffix)"
    )
    parser.add_argument('--output', metavar='PATH', help='where to write (default: in RUN/exports/)')
    parser.add_argument(
        '--precision', choices=PRECISIONS, default='float32', help='int8 makes a smaller, faster litert file'
    )
    parser.add_argument('--network', metavar='NAME', help='which one, if the run trained several')
    parser.add_argument('--best', action='store_true', help='take the best checkpoint, not the latest')


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'run', metavar='RUN|CHECKPOINT', help="a run's folder, or any checkpoint; with --data, an export too"
    )
    _add_env(parser, "where to play, in place of the run's environment")
    _add_data(parser, 'score its actions on these episodes instead')
    _add_number(parser, '--n_episodes', 'how many to score, if not all; or to play', Default(100))
    _add_number(parser, '--seed', 'of the episodes, and of any noise', 0)
    parser.add_argument('--best', action='store_true', help='play the best epoch instead of the latest')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    parser.add_argument('--gif', metavar='FILE', help='also save the first episodes as an animated GIF')
    _add_number(parser, '--gif_episodes', 'how many the GIF shows', 1)


def _arena(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('players', nargs='+', metavar='PLAYER', help=PLAYER_FORMS)
    _add_env(parser, "the game, in place of the runs' own")
    _add_number(parser, '--n_games', 'for each pair (default: 100)')
    _add_number(parser, '--n_simulations', "for each player without @N (default: its config's)")
    _add_number(parser, '--random_opening', 'the most random moves before a game (default: 4)')
    _add_number(parser, '--seed', 'of the games (default: 0)')
    parser.add_argument('--best', action='store_true', help="take a run's best epoch instead of its latest")
    parser.add_argument('--anchor', metavar='PLAYER', help='whose rating is 0 (default: the first)')
    parser.add_argument(
        '--gin_file',
        action='append',
        default=[],
        metavar='CONFIG',
        help='a config for the gin references, and for the game if no player is a run',
    )
    parser.add_argument('--json', action='store_true', help='print one JSON object')


def _play(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', metavar='RUN|CHECKPOINT', help="a run's folder, or any checkpoint")
    _add_env(parser, "the game, in place of the run's")
    parser.add_argument(
        '--side',
        type=_side,
        default=0,
        help='when you move: first, second and so on, or a number from 0 (default: first)',
    )
    _add_number(parser, '--n_simulations', "for each move; 0 is the network alone (default: the config's)")
    _add_number(parser, '--seed', "of the game's chance and the agent's ties", 0)
    parser.add_argument('--best', action='store_true', help='play the best epoch instead of the latest')
    parser.add_argument('--hints', action='store_true', help='show its view of your moves at every turn')


def _collect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'source',
        metavar='RUN|CONFIG',
        help='a run or a checkpoint, to play its network; or a config, to play its agent',
    )
    parser.add_argument('--output', required=True, metavar='PATH', help='where to save the episodes')
    _add_env(parser, "where to play, in place of the config's environment")
    amount = parser.add_mutually_exclusive_group()
    _add_number(amount, '--n_episodes', 'episodes in all (default: 10 for each seed)')
    _add_number(amount, '--n_steps', 'steps in all; the last episode is played to its end')
    parser.add_argument(
        '--seed', '--seeds', type=int, nargs='+', default=[0], metavar='N', help='one or more (default: 0)'
    )
    parser.add_argument(
        '--training_agent', action='store_true', help='play a run with the agent that trained it'
    )
    _add_output_arguments(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('env', metavar='ENV', help=ENV_FORMS)
    _add_number(parser, '--max_steps', 'the longest that an episode goes on', 100)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a file, a folder, a glob or a Minari id')
    _add_reading_arguments(parser)
    parser.add_argument('--json', action='store_true', help='print one JSON object')


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a file, folder, quoted glob or Minari id to read')
    parser.add_argument('output', metavar='OUTPUT', help='where to write the new dataset')
    _add_reading_arguments(parser)
    _add_output_arguments(parser)


def _add_number(parser: Any, flag: str, help: str, default: int | None = None) -> None:
    """Declares `flag N` in a parser or a group of its arguments. The help ends with the default, if any."""
    ending = '' if default is None else f' (default: {default})'
    parser.add_argument(flag, type=int, default=default, metavar='N', help=help + ending)


def _add_env(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument('--env', metavar='ENV', help=f'{purpose}. It is {ENV_FORMS}')


def _add_data(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument('--data', action='extend', nargs='+', metavar='PATH', help=purpose)
    _add_inputs(parser)


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--inputs',
        action='extend',
        nargs='+',
        metavar='KEY',
        help="keep only these keys of the data's dict observation, as in: img arm/joints 'state[:2]'",
    )


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    _add_inputs(parser)
    parser.add_argument(
        '--gin_file',
        action='append',
        default=[],
        metavar='CONFIG',
        help='a config that says how to read the files, such as one that binds open_dataset.columns',
    )


def _add_run_arguments(parser: argparse.ArgumentParser, *, minutes: str, workers: str) -> None:
    """Declares the configs and the flags. `minutes` and `workers` are the help for those two."""
    parser.add_argument(
        'configs', nargs='*', metavar='CONFIG', help='a .gin file, or the name of a shipped config'
    )
    parser.add_argument(
        '--gin_file', action='append', default=[], metavar='CONFIG', help='the same as CONFIG'
    )
    _add_env(parser, "the environment to learn, in place of any config's; with --data, where to evaluate")
    _add_data(parser, 'episode files: a file, folder, glob or Minari id')
    parser.add_argument('--output_dir', metavar='DIR', help='where results are kept (default: under runs/)')
    parser.add_argument('--minutes', type=float, metavar='M', help=minutes)
    _add_number(parser, '--epochs', "train to N epochs in all, whatever the config's goal")
    _add_number(parser, '--seed', 'of the whole run (default: 0)')
    _add_number(parser, '--workers', workers)
    _add_number(parser, '--devices', 'with KERAS_BACKEND=jax, split each batch over N devices')
    parser.add_argument(
        '--ray_address', metavar='ADDRESS', help="use this Ray cluster; 'local' starts one on this machine"
    )


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares how the output is written."""
    parser.add_argument(
        '--format',
        choices=list(WRITERS),
        help='what to write (default: tf_agents if the output ends in .tfrecord, else minari)',
    )
    parser.add_argument('--overwrite', action='store_true', help='replace a dataset that is already there')
    _add_number(parser, '--episodes_per_shard', 'split TF-Agents records into files of N episodes')
    parser.add_argument(
        '--fps', type=float, metavar='F', help="LeRobot's steps a second (default: the data's, or 30)"
    )
    parser.add_argument(
        '--video',
        action='store_true',
        default=None,
        help="store LeRobot's pictures as lossy video, not as PNG",
    )
    parser.add_argument('--task', metavar='TEXT', help="the instruction for all of LeRobot's episodes")


def _side(text: str) -> int:
    if text.lower() in _SIDES:
        return _SIDES.index(text.lower())
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f'give {", ".join(_SIDES)} or a number from 0, not {text!r}')
    return int(text)


def train_configs() -> list[str]:
    """Returns the names of the shipped configs that describe one run."""
    return [name for name in shipped_configs() if not name.startswith('sweeps/')]


def shipped_sweeps() -> str:
    """Lists the shipped configs that describe a sweep."""
    return ', '.join(name for name in shipped_configs() if name.startswith('sweeps/'))


_COMMANDS = {
    'train': (_train, 'Train in an environment, from a config, or from episode files.'),
    'sweep': (_sweep, 'Train many settings and seeds, and rank them.'),
    'report': (_report, 'Write one HTML page about a run or a sweep.'),
    'diagnose': (_diagnose, 'Say why a run does not learn, and whether its search helps.'),
    'export': (_export, "Write a run's network as a Keras, SavedModel, LiteRT or ONNX file."),
    'evaluate': (_evaluate, "Play a run's network, or score it on data, and print how it does."),
    'arena': (_arena, 'Play runs, checkpoints and agents against each other, and rate them.'),
    'play': (_play, "Play a game against a run's agent, and see what it thinks."),
    'collect': (_collect, "Record episodes of a run's network or of a config's agent."),
    'check': (_check, 'Try an environment, and point out what would give wrong results.'),
    'inspect': (_inspect, 'Describe episode files, and point out anything suspicious.'),
    'convert': (_convert, 'Write episode files again in another format.'),
}
