"""Writes api.md from the docstrings. A test fails when it is out of date.

Usage: python docs/make_api.py
"""

import dataclasses
import inspect
import pathlib
from collections.abc import Iterator
from typing import Any

import episodic_trainer as et

PAGE = pathlib.Path(__file__).with_name('api.md')
SECTIONS = {
    'core': 'Data',
    'support': 'Compression',
    'trainers': 'Training',
    'functions': 'Functions',
    'networks': 'Networks',
    'inference': 'Predictors',
    'replay': 'Replay',
    'runs': 'Runs',
    'config': 'Configs',
    'sweeps': 'Sweeps',
    'rankings': 'Results of sweeps',
    'reports': 'Reports',
    'findings': 'Diagnosis',
    'collection': 'Collection',
    'parallel': 'Workers',
    'agents': 'Agents',
    'envs': 'Environments',
    'formats': 'Episode files',
}
INTRODUCTION = """# API reference

Everything is `episodic_trainer.NAME`. In gin, `NAME.parameter = value` binds a parameter of any function or
class that takes options. Each name links to its source, whose docstring describes every argument.

`python docs/make_api.py` writes this page.
"""


class _Text(str):
    __repr__ = str.__str__


def parameters(function: Any, n_skipped: int = 0) -> str:
    """Returns the parameter list, without types and with defaults as one would write them."""
    listed = []
    for each in list(inspect.signature(function).parameters.values())[n_skipped:]:
        is_named = each.default is not each.empty and hasattr(each.default, '__name__')
        default = _Text(each.default.__name__) if is_named else each.default
        listed.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(listed))


def summary(thing: Any) -> str:
    return ' '.join((inspect.getdoc(thing) or '').partition('\n\n')[0].split())


def members(kind: type) -> Iterator[str]:
    """Yields a line for each public method and property that the class itself documents."""
    for name, member in vars(kind).items():
        function = getattr(member, '__func__', member)
        if name.startswith('_') or not function.__doc__:
            continue
        if inspect.isfunction(function):
            n_skipped = int(not isinstance(member, staticmethod))
            yield f'  - `{name}{parameters(function, n_skipped)}` {summary(function)}'
        elif type(member).__name__ in ('property', 'cached_property'):
            yield f'  - `{name}` {summary(member)}'


def entry(name: str, thing: Any) -> Iterator[str]:
    is_class = inspect.isclass(thing)
    is_record = is_class and (dataclasses.is_dataclass(thing) or issubclass(thing, tuple))
    has_arguments = (
        not is_class or is_record or ('__init__' in vars(thing) and not getattr(thing, '_is_protocol', False))
    )
    arguments = f'`{parameters(thing)}`' if has_arguments else ''
    yield f'- [`{name}`](../{thing.__module__.replace(".", "/")}.py){arguments} {summary(thing)}'
    yield from members(thing) if is_class else ()


def page() -> str:
    sections: dict[str, list[str]] = {package: [] for package in SECTIONS}
    for name in sorted({*et.__all__, 'AddMask'}, key=lambda name: (getattr(et, name).__module__, name)):
        thing = getattr(et, name)
        sections[thing.__module__.split('.')[1]] += entry(name, thing)
    return INTRODUCTION + ''.join(
        f'\n## {SECTIONS[package]}\n\n' + '\n'.join(lines) + '\n' for package, lines in sections.items()
    )


if __name__ == '__main__':
    PAGE.write_text(page(), encoding='utf-8')
