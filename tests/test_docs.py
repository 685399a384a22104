import pathlib
import re
import shlex

import gin
import pytest

import episodic_trainer as et
from episodic_trainer.cli.parser import make_parser

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def blocks(page, language):
    return re.findall(rf'^```{language}\n(.*?)```', page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    marks = {'service': [pytest.mark.xdist_group('ray')]}
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize(
        'page', [pytest.param(page, id=page.stem, marks=marks.get(page.stem, ())) for page in pages]
    )


@pytest.fixture
def python_blocks(page, tmp_path, monkeypatch):
    """The page's program, in an empty folder. A block that begins with a file's name is saved there."""
    monkeypatch.chdir(tmp_path)
    program = []
    for block in blocks(page, 'python'):
        if name := re.match(r'# (\w+\.py)\n', block):
            (tmp_path / name[1]).write_text(block)
        else:
            program.append(block)
    return program


@pages_with('python')
def test_a_pages_python_runs_from_top_to_bottom(page, python_blocks):
    assert python_blocks
    exec('\n'.join(python_blocks), {})


@pages_with('gin')
def test_a_pages_gin_loads(page, python_blocks, tmp_path):
    for block in blocks(page, 'gin'):
        gin.clear_config()
        (tmp_path / 'snippet.gin').write_text(block)
        et.load_config(['snippet.gin'])
        assert gin.config_str()


@pages_with('sh')
def test_a_pages_commands_have_real_flags_configs_and_scripts(page):
    for line in '\n'.join(blocks(page, 'sh')).replace('\\\n', ' ').splitlines():
        words = shlex.split(re.sub(r' \[--.*', '', line), comments=True)
        assert all((ROOT / word).exists() for word in words if word.startswith(('bin/', 'benchmarks/')))
        if words and re.fullmatch('bin/(train|sweep)|(bin/)?episodic-trainer', words[0]):
            args = make_parser().parse_args(
                words[1:] if 'trainer' in words[0] else [words[0][4:], *words[1:]]
            )
            gin.clear_config()
            et.load_config(getattr(args, 'configs', ()), args.gin_param)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f'(docs/{page.name})' not in PAGES[0].read_text()] == []
