"""What the exported formats share: the names of tensors, and the label that each file carries."""

import dataclasses
import json
import pathlib
import re
from typing import NamedTuple

from episodic_trainer.core.errors import DataError
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.support.archive import decode, encode
from episodic_trainer.support.versions import VersionError, check_version

VERSION = 2  # Version 1 names no kinds of head.
LABEL_KEY = 'episodic_trainer'
SERVING = 'serving_default'
GRAPH_FILE = 'saved_model.pb'
MAX_BYTES = 1 << 31  # Protocol buffers and flatbuffers hold no more.

# Each format has a place for text of one's own, and stores it as it is. So the label is found, and says
# which runtime is needed, before any is imported.
_LABEL = re.compile(rb'\{"episodic_trainer_export": [ -~]*\n')


class Format(NamedTuple):
    suffix: str
    beginning: bytes  # A pattern. It tells an export from an archive that holds one.


FORMATS = {
    'keras': Format('.keras', rb'PK'),
    'saved_model': Format('', rb'\x08'),
    'litert': Format('.tflite', rb'....TFL3'),
    'onnx': Format('.onnx', rb'\x08'),
}


@dataclasses.dataclass(frozen=True)
class Label:
    """What an exported file says about itself.

    Attributes:
        format: A key of `FORMATS`.
        signature: The network's.
        inputs: The names of the input leaves, then of the masks that change outputs.
        outputs: The names of the heads.
    """

    format: str
    signature: NetworkSignature
    inputs: list[str]
    outputs: list[str]

    @classmethod
    def of(cls, format: str, signature: NetworkSignature) -> 'Label':
        """Names each tensor by its path.

        In ONNX no input can have the name of an output, and in Keras none can have a slash.
        """
        separator = '.' if format == 'keras' else '/'
        outputs = [head.path or 'output' for head in signature.heads]
        masks = [f'mask/{h.path}' if h.path else 'mask' for h in signature.heads if h.mask_mode != 'loss']
        inputs: list[str] = []
        for name in [*(path or 'input' for path in signature.input_structure.paths), *masks]:
            name = name.replace('/', separator)
            while name in outputs or name in inputs:
                name = f'input{separator}{name}'
            inputs.append(name)
        return cls(format, signature.for_acting(), inputs, outputs)

    def to_text(self) -> str:
        """Returns one line of JSON."""
        fields = vars(self) | {key: encode(value, []) for key, value in self.signature.get_state().items()}
        return json.dumps({'episodic_trainer_export': VERSION, **fields}) + '\n'


def read_export(path: pathlib.Path) -> tuple[Label, bytes]:
    """Returns the label and the content of an exported file, or of a SavedModel's folder."""
    try:
        file = path / GRAPH_FILE if path.is_dir() else path
        is_file = file.is_file()
        content = file.read_bytes() if is_file and file.stat().st_size <= MAX_BYTES else b''
    except OSError as error:
        raise DataError(f'Cannot read {path}: {error.strerror}.') from error
    how = 'Make one with network.export(path, format), or with: episodic-trainer export RUN --format litert'
    if not is_file:
        raise DataError(f'There is no exported network at {path}. {how}')
    if not (found := _LABEL.search(content)):
        raise DataError(f'{path} is damaged, or is not an export of episodic_trainer. {how}')
    try:
        fields = json.loads(found[0])
        check_version(path, fields.pop('episodic_trainer_export'), VERSION)
        signature = NetworkSignature.from_state(fields | {'signature': decode(fields['signature'], None)})
        label = Label(fields['format'], signature, fields['inputs'], fields['outputs'])
        if not re.match(FORMATS[label.format].beginning, content, re.DOTALL):
            raise ValueError(f'it does not begin like a file of the format {label.format!r}')
    except VersionError:
        raise
    except Exception as error:  # Damage can surface as nearly any error.
        raise DataError(f'{path} is damaged, or is not an export of episodic_trainer: {error}') from error
    return label, content
