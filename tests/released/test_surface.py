"""Later commits may only add to what a release offered."""

import json
import pathlib

import gin
import pytest

from tests.released import surface

LISTINGS = sorted(pathlib.Path(__file__).parent.glob('surface_*.json'))


@pytest.fixture(params=LISTINGS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def broken_calls(old, new):
    """Says how a call that fits the parameters `old` could fail, or change its meaning, with `new`."""
    old, new = ([[*each.split(' ', 2), None][:3] for each in listed or ()] for listed in (old, new))
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f'{name} is gone'
            continue
        new_position, new_kind, new_default = now.pop(name)
        if kind.startswith('POSITIONAL') and (new_position, new_kind) != (position, kind):
            yield f'{name} has moved'
        if default is not None and new_default != default:
            yield f'{name} defaults to {new_default}, not {default}'
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith('VAR'):
            yield f'{name} is new and required'


def breaks(old, new):
    gone = [f'{name} is gone' for name in old if name not in new]
    return gone + [
        f'{name}: {how}' for name in old if name in new for how in broken_calls(old[name], new[name])
    ]


def test_python_names_arguments_and_defaults_remain(released):
    assert breaks(released['python'], surface.python_names()) == []


def test_gin_names_arguments_and_defaults_remain(released):
    assert breaks(released['gin'], surface.gin_names()) == []


def test_no_new_gin_name_makes_a_short_one_ambiguous(released):
    for name in released['gin']:
        assert gin.get_configurable(name.rpartition('.')[2]) is gin.get_configurable(name)


def test_flags_remain(released):
    flags = surface.flags()
    for name, old in released['flags'].items():
        new = flags[name]
        assert (new['nargs'], new['default']) == (old['nargs'], old['default']), name
        assert new['required'] <= old['required'], name
        assert new['choices'] is None or set(old['choices']) <= set(new['choices']), name


def test_shipped_configs_remain(released):
    assert set(released['configs']) <= set(surface.configs())


@pytest.mark.parametrize(
    ('new', 'expected'),
    [
        (lambda a, b=1, c=0, *, d=2, e=3: None, []),
        (lambda a=0, b=1, d=2: None, []),
        (lambda a, b=1: None, ['d is gone']),
        (lambda a, *, b=1, d=2: None, ['b has moved']),
        (lambda a, c=0, b=1, *, d=2: None, ['b has moved']),
        (lambda a, b=5, *, d=2: None, ['b defaults to 5, not 1']),
        (lambda a, b=1, *, d=2, e: None, ['e is new and required']),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, expected):
    old = surface.parameters(lambda a, b=1, *, d=2: None)
    assert list(broken_calls(old, surface.parameters(new))) == expected
