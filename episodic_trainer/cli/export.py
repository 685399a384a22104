"""`export`: writes a run's network for other programs."""

import argparse
import contextlib
import importlib.util
import pathlib
from collections.abc import Iterator
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.interface import Interface
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.inference.runtimes import feed_signatures, import_onnx
from episodic_trainer.networks.export.export_files import check_precision, choose_format, read_export
from episodic_trainer.networks.export.file_formats import FORMATS
from episodic_trainer.runs.folder.saved_states import home_of, saved_part
from episodic_trainer.runs.int8_play import nested_rows
from episodic_trainer.runs.read_columns import read_layout
from episodic_trainer.runs.saved_run import reopen_network
from episodic_trainer.support.text import printable


def main(args: argparse.Namespace) -> None:
    if args.format is None and args.output is None:
        raise UsageError(f'Say what to write, with --format {"|".join(FORMATS)}.')
    format = choose_format(pathlib.Path(args.output or ''), args.format)
    check_precision(args.precision, format)
    if format == 'onnx' and importlib.util.find_spec('tf2onnx') is None:
        import_onnx('tf2onnx', 'Exporting to ONNX')  # It fails now, before TensorFlow has been waited for.
    network = reopen_network(args.run, args.network, args.gin_param, best=args.best)
    path = args.output or _default_path(args, FORMATS[format].suffix)
    signature = network.signature
    kept = _kept_rows(pathlib.Path(args.run), args.network) if args.precision == 'int8' else None
    network.export(path, format, precision=args.precision, **(nested_rows(signature, kept) if kept else {}))
    label, _ = read_export(pathlib.Path(path).expanduser())
    print(f'Wrote {path}. Each tensor also has a batch axis, of any size.')
    for name, leaf in zip(label.inputs, feed_signatures(signature, label.wide), strict=True):
        print(f'  input   {name}: {leaf}')
    for name, head in zip(label.outputs, signature.heads, strict=True):
        print(f'  output  {name}: float32{list(head.output.shape)}')
    for line in _meanings(args.run, signature):
        print(printable(line))


def _meanings(run: str, signature: NetworkSignature) -> Iterator[str]:
    """Yields the columns and the words of the table that the network was trained on, where they are known."""
    interface, layout = signature.interface or Interface(), read_layout(run)
    if interface.own_prepare:
        return
    names = layout.get(('observation',))
    shape = signature.input.shape if isinstance(signature.input, TensorSignature) else ()
    if isinstance(names, list) and shape[-1:] == (len(names),) and not interface.own_input:
        yield f'Input columns: {", ".join(names)}'
    if interface.words:
        yield 'Actions: ' + ', '.join(f'{number} = {word!r}' for number, word in enumerate(interface.words))


def _kept_rows(run: pathlib.Path, name: str | None) -> Any:
    """Returns the rows that a run has kept to check int8 on. Without them, its network has a few."""
    with contextlib.suppress(UsageError, KeyError):
        rows = saved_part(run, 'hooks')['int8']['rows']
        return next(iter(rows.values())) if name is None and len(rows) == 1 else rows[name]


def _default_path(args: argparse.Namespace, suffix: str) -> pathlib.Path:
    source = pathlib.Path(args.run)
    which = f'_{source.stem}' if source.is_file() else '_best' if args.best else ''
    which += '_int8' if args.precision == 'int8' else ''
    return home_of(source) / 'exports' / f'{args.network or "network"}{which}{suffix}'
