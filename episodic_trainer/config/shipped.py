"""Where the configs that come with the package are, in a checkout or in an installation."""

import pathlib

_PACKAGE = pathlib.Path(__file__).parent.parent


def shipped_configs() -> dict[str, pathlib.Path]:
    """Returns the configs that come with the package, by name."""
    folder = _PACKAGE / 'configs' if (_PACKAGE / 'configs').is_dir() else _PACKAGE.parent / 'configs'
    return {
        path.relative_to(folder).with_suffix('').as_posix(): path for path in sorted(folder.rglob('*.gin'))
    }
