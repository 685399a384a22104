"""`report`: writes one HTML page about a run or a sweep."""

import argparse
import json

from episodic_trainer.reports.report import report_facts, write_page
from episodic_trainer.support.text import printable


def main(args: argparse.Namespace) -> None:
    facts = report_facts(args.path)
    if args.json:
        if args.output:
            write_page(facts, args.output)
        print(json.dumps(facts, allow_nan=False))
    else:
        file = write_page(facts, args.output or args.path)
        print(printable(f'{facts["summary"]} {facts["remark"]}'.rstrip()))
        print(f'The report is {printable(file)}.')
