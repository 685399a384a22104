"""Gin configs as plain data, which can be read, combined, compared and written without building anything."""

import dataclasses
import re
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from gin import config_parser

from episodic_trainer.core.signatures import differences


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/name`, `@name()` or `%macro`, as it is written."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Config:
    """Import statements, and values by 'scope/Name.parameter' or by a macro's name. `str` gives gin text."""

    imports: tuple[str, ...] = ()
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, 'values', types.MappingProxyType(dict(self.values)))

    @classmethod
    def parse(cls, text: str) -> 'Config':
        """Reads a config that includes no other."""
        parsed = statements(text)
        imports = [each.format() for each in parsed if isinstance(each, config_parser.ImportStatement)]
        bindings = [each for each in parsed if isinstance(each, config_parser.BindingStatement)]
        return cls(tuple(imports), {key_of(each): each.value for each in bindings})

    @classmethod
    def from_plain_texts(cls, texts: Mapping[str, str]) -> 'Config':
        """Undoes `plain_values` and `repr`, through which a checkpoint's bindings have gone."""
        quoted = r"'(@[\w/]+(?:\(\))?|%[\w./]+)'"
        return cls((), {key: parse_value(re.sub(quoted, r'\1', text)) for key, text in texts.items()})

    def __str__(self) -> str:
        lines = [f'{key} = {self.values[key]!r}' for key in sorted(self.values, key=_place)]
        return '\n'.join([*self.imports, *[''] * bool(self.imports), *lines, ''])

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __or__(self, values: Mapping[str, Any]) -> 'Config':
        return Config(self.imports, {**self.values, **values})

    def with_default(self, key: str, value: Any, details: Mapping[str, Any] | None = None) -> 'Config':
        """Unless the config sets `key`, returns it with `value` there, and the `details` that it lacks."""
        if key in self:
            return self
        return Config(self.imports, {key: value, **(details or {}), **self.values})

    def with_defaults(self, values: Mapping[str, Any]) -> 'Config':
        """Returns the config with those of `values` that it lacks."""
        return Config(self.imports, {**values, **self.values})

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

    def referent(self, key: str) -> str:
        """Returns 'mlp' if `key` is bound to `@mlp` or `@scope/module.mlp()`, also by a macro; else ''."""
        value = self.expand(self.values.get(key))
        name = isinstance(value, Reference) and re.fullmatch(r'@(.*[./])?(\w+)(\(\))?', value.text)
        return name[2] if name else ''

    def plain_values(self) -> dict[str, Any]:
        """Returns the values with references as text, and with no module in any name."""
        return {short_key(key): _plain(value) for key, value in self.values.items()}


class _KeepReferences(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f'@{scoped_configurable_name}' + '()' * evaluate)

    def macro(self, macro_name: str) -> Reference:
        return Reference(f'%{macro_name}')


def statements(text: str) -> list[Any]:
    """Returns gin's statements in `text`, without importing or binding anything."""
    return list(config_parser.ConfigParser(text, _KeepReferences()))


def parse_value(text: str) -> Any:
    """Returns the value that gin text stands for. `repr` is the inverse."""
    return config_parser.ConfigParser(text, _KeepReferences()).parse_value()


def key_of(statement: config_parser.BindingStatement) -> str:
    scope, selector, parameter = statement[:3]
    return f'{scope}/' * bool(scope) + selector + f'.{parameter}' * bool(parameter)


def short_key(key: str) -> str:
    """Drops the module from 'scope/module.Name.parameter'."""
    return re.sub(r'(\w+\.)+(?=\w+\.\w+$)', '', key)


def is_macro(key: str) -> bool:
    return '.' not in key


def references(value: Any) -> Iterator[str]:
    """Yields the text of every reference inside `value`."""
    if isinstance(value, Reference):
        yield value.text
    elif isinstance(value, Mapping | list | tuple):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from references(each)


def canonical(value: Any) -> str:
    """Returns one text for all spellings of a value: `1e3` and `1000`, lists and tuples, any dict order."""
    if isinstance(value, Mapping):
        return '{' + ', '.join(sorted(f'{canonical(k)}: {canonical(v)}' for k, v in value.items())) + '}'
    if isinstance(value, list | tuple):
        return f'[{", ".join(map(canonical, value))}]'
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def changed_keys(saved: Mapping[str, str], current: Mapping[str, str], free: Collection[str]) -> list[str]:
    """Returns the keys whose values differ, in more than spelling.

    Args:
        saved, current: The gin text of each value, by its key.
        free: The keys to leave out.
    """

    def value(texts: Mapping[str, str], key: str) -> str | None:
        return canonical(parse_value(texts[key])) if key in texts else None

    keys = [key for key in {**saved, **current} if key not in free and saved.get(key) != current.get(key)]
    return [key for key in keys if value(saved, key) != value(current, key)]


def changes(saved: Mapping[str, str], current: Mapping[str, str], free: Collection[str]) -> str:
    """Describes the `changed_keys`; '' if there are none."""
    keys = changed_keys(saved, current, free)
    return differences(*({key: texts[key] for key in keys if key in texts} for texts in (saved, current)))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_plain, value.items()))
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Reference):
        return re.sub(r'(\w+\.)+(?!.*/)', '', value.text) if value.text.startswith('@') else value.text
    return value


def _place(key: str) -> tuple[bool, str, str]:
    return not is_macro(key), re.sub('.*/', '', key).lower(), key
