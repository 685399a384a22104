"""Finding config files, and reading them with the files that they include."""

import contextlib
import dataclasses
import io
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gin import config_parser

from episodic_trainer.config import gin_internals
from episodic_trainer.config.bindings import key_of, references, statements
from episodic_trainer.config.inheritance import Layer
from episodic_trainer.config.mistakes import explained, noting_dropped_arguments
from episodic_trainer.config.module_folders import add_module_folder, warn_if_hidden
from episodic_trainer.config.ownership import ledger
from episodic_trainer.config.shipped import shipped_configs
from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.support.text import read_text

_TYPOGRAPHY = str.maketrans({'\xa0': ' ', '\u200b': None, '‘': "'", '’': "'", '“': '"', '”': '"', '−': '-'})


def find_config(name: str, beside: pathlib.Path | None = None) -> pathlib.Path:
    """Returns the file that `name` stands for: a path, also from the folder `beside`, or a shipped config."""
    for path in ((beside or pathlib.Path()) / name, pathlib.Path(name), pathlib.Path(f'{name}.gin')):
        if path.is_file():
            return path
    shipped, bare = shipped_configs(), name.removeprefix('configs/').removesuffix('.gin')
    if bare not in shipped:
        if '=' in name:
            raise UsageError(f'There is no config {name!r}. Quote each binding, after its own --gin_param.')
        if pathlib.Path(name, 'sweep.json').is_file():
            raise UsageError(
                f"{name} is a sweep's folder. Once it has ended, train {pathlib.Path(name, 'best.gin')}."
            )
        if (saved := pathlib.Path(name, 'config.gin')).is_file():
            raise UsageError(f"{name} is a run's folder. To resume it, give: {saved} --output_dir {name}")
        nearby = [path.name for path in (beside or pathlib.Path()).glob('*.gin')]
        hint = (
            ' To train on episode files, use --data.'
            if pathlib.Path(name).is_dir()
            else suggestion(bare, shipped) or suggestion(name, nearby)
        )
        alike = ', '.join(
            each for each in shipped if each.startswith('sweeps/') == bare.startswith('sweeps/')
        )
        raise UsageError(f"There is no config '{name}'.{hint}\nGive a .gin file, or one of: {alike}.")
    return shipped[bare]


def load_config(
    configs: Iterable[str] = (), bindings: Iterable[str] = (), *, inherit: bool | None = None
) -> None:
    """Parses config files and then single bindings. Later ones win.

    A config can `import` modules that lie beside it or in the working directory.

    Args:
        configs: Paths of `.gin` files, or names of shipped configs such as 'cartpole'.
        bindings: Lines of gin, such as `'Adam.learning_rate = 1e-3'`.
        inherit: Whether to keep the bindings of earlier calls. `None` keeps them, and warns if this call has
            `configs` that leave some of them in force.
    """
    add_module_folder(pathlib.Path(), first=True)
    for path in shipped_configs().values():  # A run's config.gin no longer lies beside their modules.
        add_module_folder(path.parent.resolve())
    configs = list(configs)
    layer = Layer(configs, inherit)
    for each in _config_texts(configs, bindings):
        with contextlib.nullcontext() if each.file else noting_dropped_arguments():
            each.load(layer)
    layer.finish()
    for reference in gin_internals.bound_references():
        name = '/'.join(reference.scopes)
        if reference.selector == 'gin.macro' and (name, 'gin.macro') not in gin_internals.bindings():
            raise UsageError(f'The config uses %{name}, but never sets it. Add a line: {name} = ...')


def written_bindings(
    configs: Iterable[str], bindings: Iterable[str] = ()
) -> Iterator[tuple[str, Any, pathlib.Path | None]]:
    """Yields the key, the value and the file of each binding as it is spelt, following includes."""
    for each in _config_texts(configs, bindings):
        for statement, file in each.statements():
            if isinstance(statement, config_parser.BindingStatement):
                yield key_of(statement), statement.value, file


def mentioned_names(configs: Iterable[str], bindings: Iterable[str]) -> set[str]:
    """Returns the modules, configurables and macros that these name, without importing anything."""
    names = set()
    for text in _config_texts(configs, bindings):
        for statement, _ in text.statements():
            if isinstance(statement, config_parser.ImportStatement):
                names.add(statement.module)
            else:
                names.update(re.findall(r'\w+', ' '.join([statement.selector, *references(statement.value)])))
    return names


def _config_texts(configs: Iterable[str], bindings: Iterable[str]) -> Iterator['_ConfigText']:
    for name in configs:
        yield _ConfigText().include(name)
    yield from map(_ConfigText, bindings)


@dataclasses.dataclass(frozen=True)
class _ConfigText:
    """A binding that was given by itself, or the text of a `file` that was reached through `parents`."""

    text: str = ''
    file: pathlib.Path | None = None
    parents: tuple[pathlib.Path, ...] = ()

    def include(self, name: str) -> '_ConfigText':
        path = find_config(name, self.file and self.file.parent).resolve()
        parents = (*self.parents, self.file) if self.file else ()
        if path in parents:
            raise UsageError(
                f'{path} includes itself, through {" and ".join(each.name for each in parents)}.'
            )
        return _ConfigText(read_text(path), path, parents)

    def load(self, layer: Layer) -> None:
        if self.file:
            add_module_folder(self.file.parent)
        with self._opened() as source:
            parsed = statements(source.getvalue())
            modules = [each.module for each in parsed if isinstance(each, config_parser.ImportStatement)]
            for module in modules:
                warn_if_hidden(module)
            gin_internals.parse_config(source, lambda name: self.include(name).load(layer), layer.note)
        ledger().imports.update(modules)

    def statements(self) -> Iterator[tuple[Any, pathlib.Path | None]]:
        """Yields each import and binding with its file, following includes."""
        with self._opened() as source:
            parsed = statements(source.read())
        for statement in parsed:
            if isinstance(statement, config_parser.IncludeStatement):
                yield from self.include(statement.filename).statements()
            elif isinstance(statement, config_parser.BindingStatement | config_parser.ImportStatement):
                yield statement, self.file

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.StringIO]:
        source = io.StringIO(_as_typed(self.text).rstrip('\x1a') + '\n')
        source.name = str(self.file or f'--gin_param {self.text!r}')
        with explained(self.text, source.name, self.file):
            yield source


def _as_typed(text: str) -> str:
    """Undoes a word processor's quotes and spaces, but not inside strings that are quoted properly."""
    pieces = re.split(r"""('[^'\n]*'|"[^"\n]*"|#.*)""", text)
    return ''.join(piece if index % 2 else piece.translate(_TYPOGRAPHY) for index, piece in enumerate(pieces))
