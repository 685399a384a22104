"""`python -m episodic_trainer`."""

from episodic_trainer.cli.main import program

raise SystemExit(program())
