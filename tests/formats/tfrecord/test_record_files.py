import gzip
import os
import struct
import tracemalloc
import zlib

import pytest

from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.tfrecord import record_files

RECORDS = [b'first', b'', bytes(range(256)) * 3, b'last']
PACKERS = {'plain': bytes, 'gzip': gzip.compress, 'zlib': zlib.compress}


def reader(tmp_path, content):
    path = tmp_path / 'data'
    path.write_bytes(content)
    return record_files.RecordReader(path)


def test_the_checksum_is_the_masked_crc32c_of_the_standard_check_string():
    crc = 0xE3069283
    assert record_files.frame([b'123456789'])[-4:] == struct.pack(
        '<I', ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    )


@pytest.mark.parametrize('pack', PACKERS.values(), ids=PACKERS)
def test_records_larger_and_smaller_than_a_chunk_come_back(tmp_path, pack):
    records = [*RECORDS, os.urandom(700_000), bytes(900_000), *(b'%d' % i for i in range(30_000))]
    read = reader(tmp_path, pack(record_files.frame(records)))
    assert list(read) == records
    assert not read.is_cut_off
    assert record_files.peek(read.path) == b'first'


def test_gzip_files_may_be_joined(tmp_path):
    assert list(reader(tmp_path, gzip.compress(record_files.frame(RECORDS)) * 2)) == RECORDS * 2


@pytest.mark.parametrize('length', [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_a_magic_number_is_not_one(tmp_path, length):
    assert list(reader(tmp_path, record_files.frame([bytes(length)]))) == [bytes(length)]


def test_a_cut_anywhere_keeps_the_whole_records(tmp_path):
    content = record_files.frame(RECORDS)
    ends = [len(record_files.frame(RECORDS[:count])) for count in range(1, 5)]
    for size in range(1, len(content)):
        read = reader(tmp_path, content[:size])
        assert list(read) == RECORDS[: sum(end <= size for end in ends)]
        assert read.is_cut_off == (size not in ends)


def test_a_compressed_file_without_its_end_is_cut_off(tmp_path):
    read = reader(tmp_path, gzip.compress(record_files.frame(RECORDS))[:-5])
    assert list(read) == RECORDS
    assert read.is_cut_off


def test_any_changed_byte_is_noticed_after_the_records_before_it(tmp_path):
    content = record_files.frame(RECORDS)
    for position in range(len(record_files.frame(RECORDS[:2])), len(record_files.frame(RECORDS[:3]))):
        damaged = bytearray(content)
        damaged[position] ^= 0x10
        records = iter(reader(tmp_path, damaged))
        assert [next(records), next(records)] == RECORDS[:2]
        with pytest.raises(DataError, match=r'data, record 2: its \w+ does not match its checksum'):
            next(records)


def test_damaged_compression_is_an_error(tmp_path):
    content = bytearray(gzip.compress(record_files.frame(RECORDS)))
    content[-6] ^= 1
    with pytest.raises(DataError, match='compressed data is corrupt'):
        list(reader(tmp_path, content))


def test_a_record_beyond_the_limit_is_refused_by_its_header(tmp_path):
    length = struct.pack('<Q', limits.MAX_RECORD_BYTES + 1)
    with pytest.raises(DataError, match='record 4, would take .* limit'):
        list(reader(tmp_path, record_files.frame(RECORDS) + length + record_files.frame([length])[-4:]))


@pytest.mark.parametrize('pack', PACKERS.values(), ids=PACKERS)
def test_memory_does_not_grow_with_the_file(tmp_path, pack):
    read = reader(tmp_path, pack(record_files.frame([bytes(10_000)]) * 2000))
    tracemalloc.start()
    try:
        assert sum(map(len, read)) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    'content', [b'', b'x', b'a,b\n1,2\n' * 9, bytes(64), gzip.compress(b'text' * 9, mtime=0), b'\x78\x9c' * 9]
)
def test_other_files_are_not_tfrecords(tmp_path, content):
    assert record_files.peek(reader(tmp_path, content).path) is None
