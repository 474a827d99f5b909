"""`sppcls ablate`."""

from sppcls.tasks.classification.ablation import AblationConfig, run_ablation

Config, run = AblationConfig, run_ablation
