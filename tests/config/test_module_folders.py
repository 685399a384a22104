import importlib
import io
import pkgutil
import sys

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.support.imports import import_extra
from episodic_trainer.sweeps import checks
from episodic_trainer.sweeps.grid import Grid


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """A run's folder whose config imports a module that imports a package. Each says when it runs."""
    monkeypatch.setattr(sys, 'path', [each for each in sys.path if each])
    (tmp_path / 'sent_package').mkdir()
    imports = {'sent_model': 'import sent_package.inner', 'sent_package/inner': '', 'sent_optional': ''}
    for name, line in imports.items():
        (tmp_path / f'{name}.py').write_text(f'import sys\nprint("ran", __name__, file=sys.stderr)\n{line}')
    (tmp_path / 'config.gin').write_text('import sent_model\nmlp.dropout = 0.1')
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith('sent_')]:
        del sys.modules[name]


def beginnings(text):
    return [' '.join(line.split()[:2]) for line in text.splitlines()]


@pytest.mark.parametrize('is_on_path', [False, True])
def test_each_module_of_a_run_is_named_before_it_runs(sent, capfd, is_on_path):
    sys.path += [str(sent)] * is_on_path
    et.load_config([str(sent / 'config.gin')])
    assert beginnings(capfd.readouterr().err) == [
        'Importing sent_model',
        'ran sent_model',
        'Importing sent_package.inner',
        'ran sent_package.inner',
    ]


def test_a_sweep_names_them_too(sent, capfd):
    checks.resolve([str(sent / 'config.gin')], [], Grid.parse({}))
    assert beginnings(capfd.readouterr().err) == ['Importing sent_model', 'Importing sent_package.inner']


def test_the_working_folder_serves_an_environment_id_but_no_library(sent, monkeypatch, capfd):
    (sent / 'config.gin').unlink()
    monkeypatch.chdir(sent)
    et.load_config()
    with pytest.raises(et.UsageError, match="No module named 'sent_optional'"):
        import_extra('sent_optional', 'formats', 'Reading')
    et.make_env('sent_model:CartPole-v1')
    assert beginnings(capfd.readouterr().err) == ['ran sent_model', 'ran sent_package.inner']


def test_a_library_finds_there_what_the_users_code_asks_it_for(sent, monkeypatch):
    monkeypatch.chdir(sent)
    et.load_config()
    (sent / 'sent_optional.py').write_text('def answer():\n    return 42')
    assert np.load(io.BytesIO(b'csent_optional\nanswer\n(tR.'), allow_pickle=True) == 42
    assert pkgutil.resolve_name('sent_model').__file__ == str(sent / 'sent_model.py')


def test_a_librarys_own_import_finds_nothing_there_even_if_the_user_calls_it(sent, monkeypatch):
    monkeypatch.chdir(sent)
    et.load_config()
    library = {'__name__': 'library'}
    exec(compile('def call():\n    import sent_optional', '/site-packages/library.py', 'exec'), library)
    with pytest.raises(ModuleNotFoundError):
        library['call']()


def test_the_programs_own_imports_are_left_alone(sent, capfd):
    sys.path.append(f'{sent}/.')
    et.load_config([str(sent / 'config.gin')])
    capfd.readouterr()
    assert import_extra('sent_optional', 'formats', 'Reading')
    del sys.modules['sent_optional']
    sys.path[:] = [str(sent), *sys.path]
    et.load_config([str(sent / 'config.gin')])
    capfd.readouterr()
    importlib.import_module('sent_optional')
    assert capfd.readouterr().err == 'ran sent_optional\n'


def test_a_module_that_an_installed_one_hides_is_named(sent):
    (sent / 'colorsys.py').touch()
    (sent / 'config.gin').write_text('import colorsys')
    with pytest.warns(UserWarning, match=f"'import colorsys' takes the installed .* not {sent}/colorsys.py"):
        et.load_config([str(sent / 'config.gin')])
