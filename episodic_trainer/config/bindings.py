"""Gin configs as plain data, so that a sweep can combine and compare them without building anything."""

import dataclasses
import pathlib
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gin import config_parser

from episodic_trainer.config.files import as_typed, find_config
from episodic_trainer.core.errors import UsageError
from episodic_trainer.support.text import read_text


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name`, `@name()` or `%macro`, as it is written."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _KeepReferences(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f'@{scoped_configurable_name}' + '()' * evaluate)

    def macro(self, macro_name: str) -> Reference:
        return Reference(f'%{macro_name}')


def parse_value(text: str) -> Any:
    """Returns the value that gin text stands for. `repr` is the inverse."""
    return config_parser.ConfigParser(text, _KeepReferences()).parse_value()


def references(value: Any) -> Iterator[str]:
    """Yields the text of every reference inside `value`."""
    if isinstance(value, Reference):
        yield value.text
    elif isinstance(value, dict | list | tuple):
        for each in value.items() if isinstance(value, dict) else value:
            yield from references(each)


def canonical(value: Any) -> str:
    """Returns one text for all spellings of a value: `1e3` and `1000`, lists and tuples, any dict order."""
    if isinstance(value, dict):
        return '{' + ', '.join(sorted(f'{canonical(k)}: {canonical(v)}' for k, v in value.items())) + '}'
    if isinstance(value, list | tuple):
        return f'[{", ".join(map(canonical, value))}]'
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_macro(key: str) -> bool:
    return '.' not in key


@dataclasses.dataclass(frozen=True)
class Config:
    """Import statements, and values by 'scope/Name.parameter' or by a macro's name."""

    imports: tuple[str, ...]
    values: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> 'Config':
        """Reads a config that includes no other."""
        statements = list(config_parser.ConfigParser(text, _KeepReferences()))
        return cls(
            tuple(each.format() for each in statements if isinstance(each, config_parser.ImportStatement)),
            {
                _key(each): each.value
                for each in statements
                if isinstance(each, config_parser.BindingStatement)
            },
        )

    def __str__(self) -> str:
        lines = [f'{key} = {self.values[key]!r}' for key in sorted(self.values, key=_place)]
        return '\n'.join([*self.imports, *[''] * bool(self.imports), *lines, ''])

    def __or__(self, values: Mapping[str, Any]) -> 'Config':
        return Config(self.imports, {**self.values, **values})

    def without(self, keys: Iterable[str]) -> 'Config':
        dropped = set(keys)
        return Config(self.imports, {key: value for key, value in self.values.items() if key not in dropped})

    def without_unused_macros(self) -> 'Config':
        used = set(references(self.values))
        unused = [key for key in self.values if is_macro(key) and f'%{key}' not in used]
        return self.without(unused).without_unused_macros() if unused else self

    def expand(self, value: Any) -> Any:
        """Returns the value of a macro that this config sets, and anything else as it is."""
        if isinstance(value, Reference) and (name := value.text.removeprefix('%')) in self.values:
            return self.without([name]).expand(self.values[name])
        return value

    def plain_values(self) -> dict[str, Any]:
        """Returns the values with references as text, and with no module in any name."""
        return {short_name(key, 2): _plain(value) for key, value in self.values.items()}


def short_name(name: str, n_parts: int) -> str:
    """Drops the module from 'scope/module.Name' (1 part) or 'scope/module.Name.parameter' (2 parts)."""
    scope, slash, selector = name.rpartition('/')
    return scope + slash + '.'.join(selector.split('.')[-n_parts:])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_plain, value.items()))
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Reference):
        return '@' + short_name(value.text[1:], 1) if value.text.startswith('@') else value.text
    return value


def _key(statement: config_parser.BindingStatement) -> str:
    scope, selector, parameter = statement[:3]
    return f'{scope}/' * bool(scope) + selector + f'.{parameter}' * bool(parameter)


def _place(key: str) -> tuple[bool, str, str]:
    return not is_macro(key), re.sub('.*/', '', key).lower(), key


def written_bindings(
    configs: Iterable[str], bindings: Iterable[str] = ()
) -> Iterator[tuple[str, Any, pathlib.Path | None]]:
    """Yields the key, the value and the file of each binding as it is spelt, following includes."""
    for name in configs:
        yield from _read_file(find_config(name).resolve(), ())
    for binding in bindings:
        yield from _read(binding, ())


def _read_file(path: pathlib.Path, including: tuple[pathlib.Path, ...]) -> Iterator[Any]:
    if path in including:
        raise UsageError(f'{path} includes itself, through {" and ".join(each.name for each in including)}.')
    yield from _read(read_text(path), (*including, path))


def _read(text: str, files: tuple[pathlib.Path, ...]) -> Iterator[Any]:
    file = files[-1] if files else None
    try:
        statements = list(config_parser.ConfigParser(as_typed(text) + '\n', _KeepReferences()))
    except (SyntaxError, tokenize.TokenError, TypeError) as error:  # The last is for a list as a dict's key.
        line = (
            f', line {error.lineno}: {(error.text or "").strip()}' if isinstance(error, SyntaxError) else ''
        )
        raise UsageError(
            f'{f"{file}{line}" if file else repr(text)}\n{error.args[0]}\n'
            'A binding is Name.parameter = value. Put text in quotes, write a function as @name, give '
            'numbers without arithmetic, and put keys that vary together in round brackets.'
        ) from None
    for statement in statements:
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _read_file(find_config(statement.filename, file and file.parent).resolve(), files)
        elif isinstance(statement, config_parser.BindingStatement):
            yield _key(statement), statement.value, file
