"""Imports that wait until they are needed, so that `import episodic_trainer` stays quick."""

import importlib
import os
from types import ModuleType
from typing import Any

from episodic_trainer.data.errors import UsageError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it.

    Args:
        module: For example 'pyarrow.parquet'.
        extra: The extra in setup.py that holds it.
        purpose: What needs it, as the subject of a sentence: 'Reading Parquet'.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the package '{module.partition('.')[0]}', which cannot be imported ({error}). "
            f'In the episodic_trainer checkout, run: pip install ".[{extra}]"'
        ) from error


class LazyModule:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith('_'):  # Introspection must not set off a slow import.
            raise AttributeError(attribute)
        os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '3')
        return getattr(importlib.import_module(self._name), attribute)


tf: Any = LazyModule('tensorflow')
gym: Any = LazyModule('gymnasium')
