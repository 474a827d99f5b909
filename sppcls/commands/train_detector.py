"""`sppcls train-detector`."""

from sppcls.tasks.detection.config import DetectorRunConfig
from sppcls.tasks.detection.training import DetectorRun

Config, run = DetectorRunConfig, DetectorRun.train
