import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic_trainer.formats.tables import file_kinds


@pytest.fixture(params=[1 << 20, 16], ids=['one block', 'many blocks'])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(file_kinds, 'BLOCK_CHARACTERS', request.param)

    def save(content, name='steps'):
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), tmp_path / name, row_group_size=3)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save
