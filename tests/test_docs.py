import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


@pytest.mark.parametrize(
    'page',
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.xdist_group('ray')] * (page.stem == 'service'))
        for page in PAGES
        if '```python' in page.read_text()
    ],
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


def test_the_api_reference_is_up_to_date():
    assert (ROOT / 'docs/api.md').read_text() == runpy.run_path(str(ROOT / 'docs/make_api.py'))['page']()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f'(docs/{page.name})' not in PAGES[0].read_text()] == []
