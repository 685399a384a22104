"""`diagnose`: says why a run does not learn."""

import argparse
import json
import textwrap

from episodic_trainer.core.errors import check_count
from episodic_trainer.findings import diagnose
from episodic_trainer.support.text import printable


def main(args: argparse.Namespace) -> None:
    n_episodes = None if args.play is None else check_count('--play', args.play, 2)
    result = diagnose(args.run, play=n_episodes, seed=args.seed, bindings=args.gin_param)
    if args.json:
        print(json.dumps(result, allow_nan=False))
        return
    print(result['summary'])
    for number, finding in enumerate(result['findings'], 1):
        _print(f'{number}. {finding["title"]}.', finding['evidence'], f'Remedy: {finding["remedy"]}')
    if search := result['search']:
        _print(f'{search["title"]}.', search['evidence'])
    if result['not_known']:
        _print(result['not_known'])


def _print(heading: str, *paragraphs: str) -> None:
    indented = (textwrap.indent(textwrap.fill(printable(each), 100), '   ') for each in paragraphs if each)
    print('', printable(heading), *indented, sep='\n')
