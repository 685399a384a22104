"""Why a run does not learn: checks of one record of facts, which is read from the run's folder."""

from episodic_trainer.findings.diagnosis import diagnose

__all__ = ['diagnose']
