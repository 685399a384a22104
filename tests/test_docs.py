import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]
RUNNABLE = ['agents', 'sokoban', 'README', 'training', 'functions', 'networks', 'replay', 'runs', 'tfrecords']


@pytest.mark.parametrize(
    'page', [page for page in PAGES if page.stem in RUNNABLE], ids=lambda page: page.stem
)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r'^```python\n(.*?)```', page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec('\n'.join(blocks), {})


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r'^#+ (.*)', target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r'[^\w -]', '', each.lower()).replace(' ', '-') for each in headings]
