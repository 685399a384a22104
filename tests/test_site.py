"""The manual as bin/docs builds it."""

import html
import pathlib
import re
import subprocess

import pytest
from markdown_it import MarkdownIt

import episodic_trainer as et

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {'index': ROOT / 'README.md', 'CHANGELOG': ROOT / 'CHANGELOG.md'} | {
    str(page.relative_to(ROOT / 'docs').with_suffix('')): page for page in sorted(ROOT.glob('docs/**/*.md'))
}
COMMONMARK = MarkdownIt().enable('table')  # GitHub's dialect.

pytestmark = pytest.mark.xdist_group('site')


@pytest.fixture(scope='module')
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp('site')
    command = [ROOT / 'bin/docs', 'build', '--site-dir', folder]
    return folder, subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope='module')
def site(build):
    folder, _ = build
    return {
        str(page.relative_to(folder).with_suffix('')): page.read_text() for page in folder.rglob('*.html')
    }


def article(page):
    return re.sub(
        r'<a class="headerlink".*?</a>', '', re.search(r'<article.*?>(.*)</article>', page, re.S)[1]
    )


def outline(markup):
    """Returns the words, and the tags that give them structure."""
    marked = re.sub(r'<(/?(?:h\d|ul|ol|li|tr|pre|blockquote|em|strong))\b[^>]*>', r' [\1] ', markup)
    return html.unescape(re.sub(r'<[^>]*>', '', marked)).split()


def test_no_link_or_anchor_is_broken_and_the_navigation_has_every_page(build):
    _, process = build
    assert process.returncode == 0, process.stdout
    assert [line for line in process.stdout.splitlines() if not line.startswith('INFO')] == []


def test_the_site_loads_nothing_from_other_hosts(site):
    assert re.findall(r'<(?:script|link|img)\b[^>]*="(?:https?:)?//[^>]*', ''.join(site.values())) == []


def test_every_public_name_has_one_entry(site):
    entries = re.findall(r'<h3 id="episodic_trainer\.[^>]*>\s*et\.(\w+)', ''.join(site.values()))
    assert sorted(entries) == sorted(et.__all__), 'List each public name once in docs/api.md.'


@pytest.mark.parametrize('name', PAGES)
def test_a_page_has_the_same_structure_and_anchors_as_on_github(site, name):
    ours, githubs = article(site[name]), COMMONMARK.render(PAGES[name].read_text())
    assert outline(ours) == outline(githubs)
    # A repeated heading fails here, because the two number its anchor differently.
    for anchor, heading in re.findall(r'<h\d id="(.*?)">(.*?)</h', ours):
        assert anchor == re.sub(r'<.*?>|&\w+;|[^\w -]', '', heading.lower()).replace(' ', '-')
