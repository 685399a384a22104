"""One HTML page about a run or a sweep. The facts are gathered first, and the page shows only those."""

from episodic_trainer.reports.report import report_facts, write_report

__all__ = ['report_facts', 'write_report']
