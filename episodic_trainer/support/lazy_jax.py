"""JAX, imported on first use. It has a module of its own so that import-linter sees who uses it."""

from typing import Any

from episodic_trainer.support.imports import ThreadedModule

jax: Any = ThreadedModule('jax')
