"""The API reference is made from the docstrings, so they must explain every public argument and field."""

import dataclasses
import inspect
import re

import episodic_trainer as et

# `AddMask` is left out, because it imports Keras.
PUBLIC = {name: vars(et)[name] for name in et.__all__ if name != 'AddMask'}


def entries(docstring, title):
    """Returns what stands before the colon in each entry of a section such as `Args:`."""
    section = re.search(rf'^{title}:\n((?:    .*\n|\n)*)', inspect.cleandoc(docstring) + '\n', re.MULTILINE)
    return re.findall(r'^    \**(\S[^:\n]*)', section[1], re.MULTILINE) if section else []


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name not in ('self', 'cls')]


def fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if not field.name.startswith('_')]
    return list(getattr(kind, '_fields', ()))


def methods(kind):
    """Yields the name and function of each public method, also those inherited within the package."""
    for name in dir(kind):
        method = getattr(kind, name, None)
        is_public = name == '__call__' or not name.startswith('_')
        if is_public and inspect.isroutine(method) and 'episodic_trainer' in str(inspect.getmodule(method)):
            yield name, method


def faults(name, docstring, expected, title='Args'):
    if not docstring:
        yield f'{name} has no docstring'
        return
    found = entries(docstring, title)
    # A lone argument needs no entry if the docstring mentions it by name.
    if title == 'Args' and len(expected) == 1 and not found and re.search(rf'\b{expected[0]}\b', docstring):
        return
    yield from (f'{name} has no entry for {each}' for each in expected if each not in found)
    yield from (f'{name} has an entry for {each}, which it lacks' for each in found if each not in expected)


def class_faults(name, kind):
    if fields(kind):
        yield from faults(name, kind.__doc__, fields(kind), 'Attributes')
    elif inspect.isfunction(inspect.unwrap(kind.__init__)) and not getattr(kind, '_is_protocol', False):
        yield from faults(name, kind.__doc__, arguments(kind.__init__))
    else:
        yield from faults(name, kind.__doc__, [])


def all_faults():
    classes = {name: kind for name, kind in PUBLIC.items() if inspect.isclass(kind)}
    # A method that implements a public protocol's, such as an agent's `act`, may rely on that docstring.
    protocols = [kind for kind in classes.values() if getattr(kind, '_is_protocol', False)]
    declared = {name for kind in protocols for name, method in methods(kind) if method.__doc__}
    for name, thing in PUBLIC.items():
        if name not in classes:
            yield from faults(name, thing.__doc__, arguments(thing))
            continue
        yield from class_faults(name, thing)
        for method_name, method in methods(thing):
            if (docstring := inspect.getdoc(method)) or method_name not in declared:
                yield from faults(method.__qualname__, docstring, arguments(method))


def test_every_public_argument_and_field_is_explained():
    assert sorted(set(all_faults())) == []
