"""`sppcls probe`."""

from sppcls.tasks.classification.probe_job import Config, run

__all__ = ["Config", "run"]
