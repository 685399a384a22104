import sys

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
