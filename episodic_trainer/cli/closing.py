"""What `train` says at the end: why the run ended, what it reached, and what to try next."""

import math
import os
import pathlib
import shlex
import shutil
import sys

from episodic_trainer.config.active import bound_value
from episodic_trainer.core.protocols import AGENT
from episodic_trainer.runs.run import Run


def closing_lines(run: Run, seconds: float) -> str:
    last = run.history[-1] if run.history else {}
    folder, program = shlex.quote(str(run.folder.path)), command_name()
    reached, steps = [], []
    if 'eval/return_mean' in last:
        reached.append(f'mean return {last["eval/return_mean"]:.4g} over {last["eval/n_episodes"]} episodes')
        steps.append(f'{program} evaluate {folder} --n_episodes 100')
    data = bound_value('Experiment.data')
    if data and not callable(data):
        steps.append(
            f'{program} evaluate {folder} --data {shlex.join([data] if isinstance(data, str) else data)}'
        )
    losses = {'train/loss': 'training loss', 'valid/loss': 'validation loss'}
    reached += [f'{words} {last[name]:.4g}' for name, words in losses.items() if name in last]
    steps += [
        f'{program} diagnose {folder}',
        f'{program} report {folder}',
        f'{program} train {folder}/config.gin --output_dir {folder} {_more(run, seconds)}',
        f'In Python: {_python(run)}',
    ]
    return (
        f'\n{_ending(run)} after epoch {run.epoch} ({seconds:.0f} s): {", ".join(reached)}.\n'
        f'The network, config.gin and metrics.jsonl are in {run.folder.path}. To try next:\n  '
        + '\n  '.join(steps)
    )


def _python(run: Run) -> str:
    """Returns a line that uses the result: as a policy, if it can act by itself."""
    network = run.network[AGENT] if isinstance(run.network, dict) else run.network
    path, name = repr(str(run.folder.path)), f', {AGENT!r}' if isinstance(run.network, dict) else ''
    interface = network.signature.interface
    if interface and interface.actions and not interface.own_input:
        return f'policy = et.load_policy({path}); policy.reset(); policy.act(observation)'
    return f'et.load_network({path}{name}).predictor().predict(observations)'


def _ending(run: Run) -> str:
    if run.ending == 'time':
        return f'Reached the time limit of {run.minutes:g} min'
    if run.ending == 'epochs' and run.minutes is not None:
        return 'Reached the limit of epochs, before that of time,'
    words = {'goal': 'Reached the goal', 'stopped': 'Stopped early', 'no improvement': 'Stopped improving'}
    return words.get(str(run.ending), 'Finished')


def _more(run: Run, seconds: float) -> str:
    """Returns the flag that lifts the limit which ended the run, for about as long again."""
    if run.ending == 'time':
        return f'--minutes {run.minutes:g}'
    if run.ending == 'no improvement':
        return f'--minutes {math.ceil(seconds / 60)}'
    if run.ending == 'stopped' and run.n_epochs:  # It stays stopped until it has more than it had.
        return f'--epochs {run.n_epochs + run.epoch}'
    return f'--epochs {2 * run.epoch}'


def command_name() -> str:
    """Returns how the user can run this program again."""
    launcher = pathlib.Path(__file__).parents[2] / 'bin/episodic-trainer'
    if shutil.which('episodic-trainer'):
        return 'episodic-trainer'
    if (launcher.parent / 'environment.sh').is_file():  # This is a checkout.
        return shlex.quote(min(str(launcher), os.path.relpath(launcher), key=len))
    return f'{shlex.quote(sys.executable)} -m episodic_trainer'
