"""`sppcls audit`."""

from sppcls.tasks.classification.audit_job import Config, run

__all__ = ["Config", "run"]
