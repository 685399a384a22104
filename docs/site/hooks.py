"""MkDocs hooks. They add the README and the changelog to the site, and a page for each section of api.md.

A section is a `## Topic`, a paragraph, and a list of groups in the form "- **Group**: `name`, `name`".
"""

import pathlib
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[2]
GROUP = re.compile(r'^- \*\*(.+)\*\*: (.*(?:\n  .*)*)', re.MULTILINE)
NAME = re.compile(r'`(\w+)`')
# mkdocstrings reads the source without running it, so it cannot see through the package's `__getattr__`.
LAZY = {'AddMask': 'networks.models.layers.AddMask'}


def on_config(config: MkDocsConfig) -> None:
    config.nav[-1]['API'] += [_file_name(topic) for topic in _sections()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {name: _read(name).replace('](docs/', '](') for name in ('README.md', 'CHANGELOG.md')}
    for topic, text in _sections().items():
        pages[_file_name(topic)] = f'# {topic}\n{GROUP.sub(_entries, text)}'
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


def _entries(group: re.Match) -> str:
    """Returns a group as a heading, and an instruction to mkdocstrings for each name."""
    return f'## {group[1]}\n\n' + ''.join(
        f'::: {_identifier(name)}\n    options:\n      heading: et.{name}\n\n'
        for name in NAME.findall(group[2])
    )


def _links(group: re.Match) -> str:
    return NAME.sub(lambda name: f'[{name[0]}][{_identifier(name[1])}]', group[0])
