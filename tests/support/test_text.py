import codecs

import numpy as np
import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.support import text
from episodic_trainer.support.text import printable, read_text

TYPED = "# Größe – 5 €\nmlp.hidden_sizes = (64, 64)\nname = 'café'\n"


@pytest.mark.parametrize('ending', ['\n', '\r\n', '\r'])
@pytest.mark.parametrize(
    ('mark', 'encoding'),
    [(b'', 'cp1252')]
    + [
        (mark, encoding)
        for encoding in ('utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le', 'utf-32-be')
        for mark in (b'', '\ufeff'.encode(encoding))
    ],
)
def test_every_usual_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, ending):
    (tmp_path / 'a.gin').write_bytes(mark + TYPED.replace('\n', ending).encode(encoding))
    assert read_text(tmp_path / 'a.gin') == TYPED


def test_a_windows_character_far_into_the_file_is_read(tmp_path):
    typed = 'a = 1\n' * 5000 + '# é'
    (tmp_path / 'a.gin').write_bytes(typed.encode('cp1252'))
    assert read_text(tmp_path / 'a.gin') == typed


@pytest.mark.parametrize('content', [b'', codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_empty_text(tmp_path, content):
    (tmp_path / 'a.gin').write_bytes(content)
    assert read_text(tmp_path / 'a.gin') == ''


@pytest.mark.parametrize('content', [np.random.default_rng(0).bytes(500), bytes(64), b'a\n' * 5000 + b'\0'])
def test_binary_files_are_refused(tmp_path, content):
    (tmp_path / 'a.gin').write_bytes(content)
    with pytest.raises(DataError, match='a.gin is not a text file'):
        read_text(tmp_path / 'a.gin')


def test_missing_files_folders_and_huge_files_are_refused(tmp_path, monkeypatch):
    for path in (tmp_path / 'absent.gin', tmp_path):
        with pytest.raises(DataError, match='cannot be read'):
            read_text(path)
    monkeypatch.setattr(text, 'MAX_TEXT_BYTES', 10)
    (tmp_path / 'a.gin').write_text('#' * 11)
    with pytest.raises(DataError, match='limit'):
        read_text(tmp_path / 'a.gin')


def test_control_characters_are_spelt_out():
    assert printable('é \x1b[2J\n\u202e\udcff') == 'é \\x1b[2J\\n\\u202e\\udcff'
