"""A module for configs to import. In a trial it plays the trial itself, which saves loading TensorFlow.

It logs 'score' = seed + epoch · height − (x − 3)², resumes as a run does, and notes each start in `starts`.
While the file 'hold' lies in the working directory, it waits after its first epoch. An epoch is a minute.
"""

import json
import os
import pathlib
import signal
import sys
import time

import gin


@gin.configurable
def toy(height=1, x=3, text='', function=None):
    """Holds the bindings."""


def _train(config, folder, seed, binding):
    from episodic_trainer.config.bindings import Config
    from episodic_trainer.runs.folder.run_folder import RunFolder

    config, run = Config.parse(f'{config.read_text()}\n{binding}'), RunFolder(folder)
    values = {key: config.expand(value) for key, value in config.values.items()}
    signal.signal(signal.SIGTERM, lambda *_: ((folder / 'saved').touch(), os._exit(130)))
    with run.locked():
        run.config.write_text(str(config))
        with (folder / 'starts').open('a') as starts:
            print(os.getpid(), os.environ['OMP_NUM_THREADS'], file=starts)
        if values.get('toy.text') == 'fail' and seed == 1:
            raise RuntimeError('=the toy broke')
        done = len(run.read_metrics())
        for epoch in range(done + 1, (values['Run.n_epochs'] or done + int(values['Run.minutes'])) + 1):
            score = seed + epoch * values.get('toy.height', 1) - (values.get('toy.x', 3) - 3) ** 2
            with run.metrics.open('a') as metrics:
                print(json.dumps({'epoch': epoch, 'score': score, 'time/epoch': 60}), file=metrics)
            while os.path.exists('hold'):
                time.sleep(0.02)
    os._exit(0)


if sys.argv[1:2] == ['train']:
    flags = dict(each.split('=', 1) for each in sys.argv[3:])
    _train(
        pathlib.Path(sys.argv[2]),
        pathlib.Path(flags['--output_dir']),
        int(flags['--seed']),
        flags.get('--gin_param', ''),
    )
