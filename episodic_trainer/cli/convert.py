"""`convert`: from any readable format to a writable one."""

import argparse

from episodic_trainer.cli.output import add_output_arguments, write_output
from episodic_trainer.formats.read import open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('path', metavar='PATH', help='a file, folder, quoted glob or Minari id to read')
    parser.add_argument('output', metavar='OUTPUT', help='where to write the new dataset')
    add_output_arguments(parser)


def main(args: argparse.Namespace) -> None:
    write_output(open_dataset(args.path), args)
