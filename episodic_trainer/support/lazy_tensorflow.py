"""TensorFlow, imported on first use. It has a module of its own so that import-linter sees who uses it."""

from typing import Any

from episodic_trainer.support import imports
from episodic_trainer.support.forks import check_not_forked


class _CheckedLazyModule(imports.LazyModule):
    def __getattr__(self, attribute: str) -> Any:
        if not attribute.startswith('_'):
            check_not_forked()
        return super().__getattr__(attribute)


tf: Any = _CheckedLazyModule('tensorflow')
