import gin
import pytest

from episodic_trainer.cli.main import main


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process and in a scratch folder; returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, bind=(), status=0):
        gin.clear_config()
        actual = main([*map(str, arguments), *(f'--gin_param={each}' for each in bind)])
        printed = capfd.readouterr()
        assert actual == status, printed.err
        return printed

    return run
