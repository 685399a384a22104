"""Says what a file is that no reader takes, and how to turn it into one that can be read."""

import contextlib
import pathlib
import re

from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.io import archives
from episodic_trainer.formats.io.blame import blame
from episodic_trainer.formats.tables import sniffer
from episodic_trainer.support.text import NotTextError

_AS_TABLE = 'Save the steps as .xlsx or CSV.'
_EXPORT = 'Export the steps as CSV or Parquet.'
_AS_ARRAYS = 'with np.savez(path, observations=..., actions=..., rewards=..., terminals=...).'
_UNPICKLE = f'It is never loaded, as that could run code. If you trust it, load it and save it {_AS_ARRAYS}'
_UNPACK = 'Unpack it, and give what it holds.'
_NO_EPISODES = 'It holds no episodes. Check the path.'

_SIGNATURES = {
    rb'\xd0\xcf\x11\xe0': f'an old Office file (.xls), or one with a password. {_AS_TABLE}',
    rb'\x80[\x02-\x05]|\((dp|lp)\d+\n': (
        'a pickle, but not of dicts with observations and actions. If those have other names, give '
        f"format='pickle' and the option columns. Otherwise: {_UNPICKLE}"
    ),
    rb'\x93NUMPY': f'a single NumPy array (.npy). Save all the arrays in one file {_AS_ARRAYS}',
    rb'MATLAB \d': f'a MATLAB file. {_EXPORT}',
    rb'SQLite format 3|.{8}DUCK': f'a database. {_EXPORT}',
    rb'RD[XA][23]\n|X\n\0\0\0': f'an R data file. {_EXPORT}',
    rb'<stata_dta>|\$FL[23]': f'a Stata or SPSS file. {_EXPORT}',
    rb'Obj\x01|ORC[\0-\x1f]': f'an Avro or ORC file. {_EXPORT}',
    rb'#ROSBAG|\x89MCAP': f'a ROS recording. {_EXPORT}',
    rb'FEA1': 'Feather of version 1. Save it as version 2, the default of to_feather.',
    rb'\x89HDF': f'HDF5 with no arrays of steps at its top. Save observations and actions {_AS_ARRAYS}',
    rb'.{257}ustar': f'a tar archive. {_UNPACK}',
    rb'7z\xbc\xaf|Rar!\x1a': f'a 7-Zip or RAR archive. {_UNPACK}',
    rb'\x28\xb5\x2f\xfd|\x04\x22\x4d\x18': f'compressed with Zstandard or LZ4. {_UNPACK}',
    rb'\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP': f'a picture. {_NO_EPISODES}',
    rb'.{4}ftyp|\x1a\x45\xdf\xa3|RIFF|OggS|ID3[\2-\4]': f'a video or a sound. {_NO_EPISODES}',
    rb'%PDF': f'a PDF document. {_AS_TABLE}',
    rb'.{12,40}brain\.Event': f'a TensorBoard log. {_NO_EPISODES}',
    rb'([\t-~]\0){8}|(\0[\t-~]){8}': 'UTF-16 text without a byte order mark. Save it as UTF-8.',
    rb'version https://git-lfs': 'a Git LFS pointer. Fetch the file itself with: git lfs pull',
    rb'(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|table|\?xml)': (
        f'a web page or XML. If it was downloaded, fetch the raw file. Otherwise: {_EXPORT}'
    ),
}
_ZIPS = {
    'an archive': f'a zip. {_UNPACK}',
    'a binary workbook': f'a binary workbook (.xlsb). {_AS_TABLE}',
    'an office document': f'a Word or PowerPoint document. {_AS_TABLE}',
    'an OpenDocument file': f'an OpenDocument file (.ods). {_AS_TABLE}',
    'an iWork document': f'a Numbers or Pages document. {_AS_TABLE}',
    'a PyTorch file': f'a PyTorch file, which is a pickle. {_UNPICKLE}',
    'a saved model': f'a saved model. {_NO_EPISODES}',
}


def explain(path: pathlib.Path) -> str:
    """Returns a message about a file that is not empty, and that no reader has detected."""
    try:
        with blame(path):
            if kind := _kind(path):
                return f'{path} is {kind}'
            with contextlib.suppress(NotTextError):
                sniffer.open_tables(path)
    except UsageError as error:
        return str(error)
    return f'{path} is not an episode file of any known format. Check the path, or export the steps as CSV.'


def _kind(path: pathlib.Path) -> str | None:
    if kind := archives.zip_kind(path):
        return _ZIPS.get(kind)
    with archives.open_bytes(path) as file:
        head, is_compressed = file.read(512), isinstance(file.raw, archives.Decompressed)
    if is_compressed and re.match(rb'PAR1|ARROW1|PK\x03\x04|\x89HDF|\x1f\x8b', head):
        return f'a compressed binary file, but only tables of text are read compressed. {_UNPACK}'
    if head.startswith(b'PK\x03\x04'):
        return 'a zip or a workbook that is cut off. Copy it again.'
    return next((kind for magic, kind in _SIGNATURES.items() if re.match(magic, head, re.DOTALL)), None)
