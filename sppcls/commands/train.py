"""`sppcls train`."""

from sppcls.tasks.classification.training import ClassifierRun, ClassifierRunConfig

Config, run = ClassifierRunConfig, ClassifierRun.train
