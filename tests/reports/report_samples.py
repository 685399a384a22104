"""Folders of runs and sweeps with metrics that a test chooses."""

import json

from episodic_trainer.rankings.scores import Scoring
from episodic_trainer.rankings.sweep_folder import Entry, Manifest, SweepFolder, TrialOutcome

HOSTILE = '</script></title></pre>"\'><img src=x onerror=alert(1)>&amp;'


def lines(**metrics):
    """Returns a line an epoch from lists of values, with `__` for `/`. `...` leaves a value out."""
    return [
        {'epoch': index + 1}
        | {k.replace('__', '/'): v[index] for k, v in metrics.items() if v[index] is not ...}
        for index in range(max(map(len, metrics.values())))
    ]


def write_run(path, epochs, config=''):
    path.mkdir(parents=True)
    (path / 'config.gin').write_text(config)
    (path / 'metrics.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in epochs))
    return path


def write_sweep(path, settings, metric='eval/return_mean', maximize=True, config=''):
    """`settings` are pairs of bindings and trials. A trial is its lines, or (lines, status, error)."""
    folder = SweepFolder(path)
    entries = [Entry(f's{index}', bindings) for index, (bindings, _) in enumerate(settings)]
    seeds = list(range(len(settings[0][1])))
    folder.write_manifest(Manifest(Scoring(metric, maximize), seeds, entries, {}, config, {}))
    for entry, (_, trials) in zip(entries, settings, strict=True):
        for seed, trial in enumerate(trials):
            epochs, status, error = trial if isinstance(trial, tuple) else (trial, 'finished', None)
            if epochs or status != 'waiting':
                run = write_run(folder.trial(entry, seed), epochs)
                TrialOutcome(status, {}, error, len(epochs)).write(run)
    return path
