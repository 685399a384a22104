"""`python -m episodic_trainer`."""

from episodic_trainer.cli.main import main

raise SystemExit(main())
