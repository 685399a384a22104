"""MkDocs hooks. They add the README and the changelog to the site, and a page for each section of api.md.

A section is a `## Topic`, a paragraph, and a list of groups in the form "- **Group**: `name`, `name`".
"""

import functools
import pathlib
import re
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[2]
GROUP = re.compile(r'^- \*\*(.+)\*\*: (.*(?:\n  .*)*)', re.MULTILINE)
NAME = re.compile(r'`(\w+)`')
# mkdocstrings reads the source without running it, so it cannot see through the package's `__getattr__`.
LAZY = {'AddMask': 'networks.models.layers.AddMask'}
# Their many subclasses link to these, and do not repeat their methods.
HEAD_BASES = ('HeadActivation', 'HeadKind')


class Classes(griffe.Extension):
    """Gives a named tuple its signature, and a method without a docstring that of the one it overrides."""

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if 'NamedTuple' in map(str, cls.bases):
            fields = [each for each in cls.attributes.values() if 'property' not in each.labels]
            kind = griffe.ParameterKind.positional_or_keyword
            parameters = [griffe.Parameter(each.name, kind=kind, default=each.value) for each in fields]
            cls.set_member('__init__', griffe.Function('__init__', parameters=griffe.Parameters(*parameters)))
        bases = cls.mro()
        if not any(base.name in HEAD_BASES for base in bases):
            for base in bases:
                for name in base.members.keys() & cls.members.keys() - {'__init__'}:
                    cls.members[name].docstring = cls.members[name].docstring or base.members[name].docstring


def on_config(config: MkDocsConfig) -> None:
    config.nav[-1]['API'] += [{topic: _file_name(topic)} for topic in _sections()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {name: _read(name).replace('](docs/', '](') for name in ('README.md', 'CHANGELOG.md')}
    for topic, text in _sections().items():
        pages[_file_name(topic)] = f'# API: {topic}\n{GROUP.sub(functools.partial(_entries, topic), text)}'
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    files.get_file_from_path('api.md').content_string = GROUP.sub(_links, _read('docs/api.md'))


def _read(path: str) -> str:
    return (ROOT / path).read_text(encoding='utf-8')


def _sections() -> dict[str, str]:
    return dict(re.findall(r'^## (.*)\n((?:(?!## ).*\n)*)', _read('docs/api.md'), re.MULTILINE))


def _file_name(topic: str) -> str:
    return re.sub(r'\W+', '-', f'api {topic.lower()}') + '.md'


def _identifier(name: str) -> str:
    return f'episodic_trainer.{LAZY.get(name, name)}'


def _entries(topic: str, group: re.Match) -> str:
    """Returns a group as a heading, and an instruction to mkdocstrings for each name."""
    text = f'## {group[1]}\n\n'
    for name in NAME.findall(group[2]):
        options = {'heading': f'et.{name}', 'inherited_members': topic != 'Heads' or name in HEAD_BASES}
        text += f'::: {_identifier(name)}\n    options: {options}\n\n'
    return text


def _links(group: re.Match) -> str:
    return NAME.sub(lambda name: f'[{name[0]}][{_identifier(name[1])}]', group[0])
