"""The label that each exported file carries, with the names of its tensors."""

import base64
import dataclasses
import io
import json
import pathlib
import re

import numpy as np

from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.networks.export.examples import Examples
from episodic_trainer.support.archive import decode, encode
from episodic_trainer.support.versions import check_version

# A file has the lowest version that holds it: 2 names kinds of head, 3 has float64 inputs, and 4 has horizons
# or an interface.
VERSION = 4

# Each format has a place for text of one's own, and stores it as it is. So the label is found, and says
# which runtime is needed, before any is imported.
_LABEL = re.compile(rb'\{"episodic_trainer_export": [ -~]*\n')


@dataclasses.dataclass(frozen=True)
class Label:
    """What an exported file says about itself.

    Attributes:
        format: Its name, such as 'onnx'.
        signature: The network's.
        inputs: The names of the input leaves, then of the masks that change outputs.
        outputs: The names of the heads.
        wide: The indices of the input leaves that are fed as float64.
        examples: What the network computed, unless it is random or the file is older than these.
    """

    format: str
    signature: NetworkSignature
    inputs: list[str]
    outputs: list[str]
    wide: list[int]
    examples: Examples | None

    @classmethod
    def of(
        cls, format: str, signature: NetworkSignature, wide: list[int], examples: Examples | None
    ) -> 'Label':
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
        return cls(format, signature.for_acting(), inputs, outputs, wide, examples)

    def to_text(self) -> str:
        """Returns one line of JSON."""
        fields = vars(self) | {key: encode(value, []) for key, value in self.signature.get_state().items()}
        arrays: list[np.ndarray] = []
        fields['examples'] = encode(self.examples and tuple(self.examples), arrays)
        fields['arrays'] = [*map(_array_to_text, arrays)]
        version = 4 if self.signature.horizons or self.signature.interface else 3 if self.wide else 2
        return json.dumps({'episodic_trainer_export': version, **fields}) + '\n'

    @classmethod
    def find(cls, content: bytes, path: pathlib.Path) -> 'Label':
        """Returns the label in the content of the file at `path`."""
        if not (found := _LABEL.search(content)):
            raise ValueError('it has no label')
        fields = json.loads(found[0])
        check_version(path, fields['episodic_trainer_export'], VERSION)
        encoded = fields.keys() & {'signature', 'horizons'}
        signature = NetworkSignature.from_state(fields | {key: decode(fields[key], None) for key in encoded})
        parts = decode(fields.get('examples'), lambda index: _array_from_text(fields['arrays'][index]))
        names = fields['inputs'], fields['outputs']
        return cls(fields['format'], signature, *names, fields.get('wide', []), parts and Examples(*parts))


def _array_to_text(array: np.ndarray) -> str:
    np.save(stream := io.BytesIO(), array)
    return base64.b64encode(stream.getvalue()).decode()


def _array_from_text(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
