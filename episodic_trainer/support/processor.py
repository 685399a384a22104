"""What this machine's processor can do."""

import importlib


def has_instructions(*names: str) -> bool:
    """Says whether it has any of these sets of instructions, by LLVM's names for them."""
    try:
        features = importlib.import_module('llvmlite.binding').get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on every system.
        return False
    return any(features.get(name) for name in names)
