"""Lists what programs can rely on: names, arguments, defaults, gin names, flags and shipped configs.

At a release, store its listing beside the others, and never edit one that is stored:

    python tests/released/surface.py > tests/released/surface_COMMIT.json
"""

import dataclasses
import inspect
import json
import pathlib
import re

import gin

import episodic_trainer as et
import episodic_trainer.testing
from episodic_trainer.cli.parser import make_parser


def default_text(value):
    if value is inspect.Parameter.empty:
        return None
    return getattr(value, '__name__', None) or re.sub(
        r' at 0x\w+|episodic_trainer[a-z_.]*\.', '', repr(value)
    )


def parameters(function):
    """Returns 'name kind default' for each parameter, or `None` where Python cannot tell."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f'{each.name} {each.kind.name} {default_text(each.default) or ""}'.strip() for each in listed]


def members(kind):
    """Returns the public members that our own classes give to `kind`, each method with its parameters."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith('episodic_trainer')]
    names = {name for base in ours for name in vars(base) if not name.startswith('_')}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    methods = {name for name in names - fields if inspect.isroutine(getattr(kind, name))}
    return {name: parameters(getattr(kind, name)) if name in methods else None for name in names | fields}


def python_names():
    public = {name: getattr(et, name) for name in et.__all__}
    public |= {f'testing.{name}': getattr(et.testing, name) for name in ('fake_batch', 'fake_episode')}
    listing = {name: parameters(thing) for name, thing in public.items()}
    for name, kind in public.items():
        if inspect.isclass(kind):
            listing |= {f'{name}.{member}': listed for member, listed in members(kind).items()}
    return listing


def gin_names():
    entries = gin.config._REGISTRY.items()
    ours = ('episodic_trainer.', 'keras.')
    return {name: parameters(entry.wrapped) for name, entry in entries if name.startswith(ours)}


def flags():
    [commands] = [action.choices for action in make_parser()._actions if action.dest == 'command']
    return {
        f'{command} {flag}': {
            'nargs': action.nargs,
            'default': repr(action.default),
            'required': action.required,
            'choices': action.choices and list(action.choices),
        }
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def configs():
    folder = pathlib.Path(et.__file__).parents[1] / 'configs'
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob('*.gin'))


if __name__ == '__main__':
    surface = {'python': python_names(), 'gin': gin_names(), 'flags': flags(), 'configs': configs()}
    print(json.dumps(surface, indent=1, sort_keys=True))
