import codecs
import io

import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.support import text
from episodic_trainer.support.text import open_text, printable, read_text

TYPED = "# Größe – 5 €\nmlp.hidden_sizes = (64, 64)\nname = 'café'\n"


@pytest.mark.parametrize('ending', ['\n', '\r\n', '\r'])
@pytest.mark.parametrize(
    ('mark', 'encoding'),
    [(b'', 'cp1252'), (b'', 'utf-8')]
    + [
        ('\ufeff'.encode(each), each)
        for each in ('utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le', 'utf-32-be')
    ],
)
def test_every_usual_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, ending):
    (tmp_path / 'a.gin').write_bytes(mark + TYPED.replace('\n', ending).encode(encoding))
    assert read_text(tmp_path / 'a.gin') == TYPED


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'cp1252'])
@pytest.mark.parametrize(
    'typed',
    [
        'é',
        "x.n = 'é'\n",
        '# señor\n',
        '0\t-0.724\t0\t-1\t\xa0\n',
        '0;0;1;-1;ÉTÉ\n' * 300,
        '°C\n#####\n#@$.#\n#####\n',
    ],
    ids=range(6),
)
def test_text_that_is_short_or_unlike_prose_is_read(tmp_path, typed, encoding):
    (tmp_path / 'a.gin').write_bytes(typed.encode(encoding))
    assert read_text(tmp_path / 'a.gin') == typed


@pytest.mark.parametrize('encoding', ['utf-8', 'cp1252'])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    typed = 'a = 1\n' * 50_000 + '# é – 5 €'
    (tmp_path / 'a.gin').write_bytes(typed.encode(encoding))
    assert read_text(tmp_path / 'a.gin') == typed


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16'])
def test_no_character_is_split_between_blocks(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, '_BLOCK_BYTES', 128)
    for length in range(55, 135):
        typed = ('0,1.5,left\n' * 20)[:length] + '🙂左é,1,2,3\n' * 20
        (tmp_path / 'a.csv').write_bytes(typed.encode(encoding))
        assert read_text(tmp_path / 'a.csv') == typed


def test_a_large_file_is_read_as_it_is_needed():
    stream = io.BytesIO('1,2,é\r\n'.encode('cp1252') * 1_000_000)
    with open_text('a.csv', stream) as file:
        assert file.readline() == '1,2,é\n'
        assert stream.tell() < 200_000
    assert stream.closed


def test_another_code_page_spoils_only_its_own_letters(tmp_path):
    (tmp_path / 'a.gin').write_bytes('# Źle\na = 1\n'.encode('cp1250'))
    assert read_text(tmp_path / 'a.gin').endswith('le\na = 1\n')


@pytest.mark.parametrize('content', [b'', codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_empty_text(tmp_path, content):
    (tmp_path / 'a.gin').write_bytes(content)
    assert read_text(tmp_path / 'a.gin') == ''


@pytest.mark.parametrize('content', [np.random.default_rng(0).bytes(500), bytes(64), b'a\n' * 5000 + b'\0'])
def test_binary_files_are_refused(tmp_path, content):
    (tmp_path / 'a.gin').write_bytes(content)
    with pytest.raises(DataError, match='a.gin is not a text file'):
        read_text(tmp_path / 'a.gin')


@pytest.mark.parametrize('encoding', ['utf-16-le', 'utf-16-be'])
def test_utf_16_without_a_mark_is_named(tmp_path, encoding):
    (tmp_path / 'a.gin').write_bytes(TYPED.encode(encoding))
    with pytest.raises(DataError, match='UTF-16 without a byte order mark.*save it as UTF-8'):
        read_text(tmp_path / 'a.gin')


def test_missing_files_folders_and_huge_files_are_refused(tmp_path):
    for path in (tmp_path / 'absent.gin', tmp_path):
        with pytest.raises(DataError, match='cannot be read'):
            read_text(path)
    (tmp_path / 'a.gin').write_text('#' * 11)
    with pytest.raises(DataError, match='limit'):
        read_text(tmp_path / 'a.gin', max_bytes=10)


def test_control_characters_are_spelt_out():
    assert printable('é \x1b[2J\n\u202e\udcff') == 'é \\x1b[2J\\n\\u202e\\udcff'
