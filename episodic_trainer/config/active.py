"""The bindings that gin holds in this process."""

from typing import Any

import gin

from episodic_trainer.config.bindings import Config, parse_value
from episodic_trainer.config.files import is_bound, unread_bindings, unwritable_bindings

__all__ = ['active_config', 'is_bound', 'unread_bindings', 'unwritable_bindings', 'written_value']


def active_config() -> Config:
    """Returns every binding that a config file can hold."""
    return Config.parse(gin.config_str())


def written_value(key: str) -> Any:
    """Returns the value of `Name.parameter` as it was written: dicts in order, and references unresolved."""
    return parse_value(repr(gin.query_parameter(key)))
