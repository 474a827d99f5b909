"""The stages that are fitted after a detector's fully connected layers: SVMs and ridge regressors."""

import logging
from pathlib import Path

from torch import Tensor

from sppcls.models import checkpoint as checkpoints
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset
from sppcls.tasks.detection.recipe import DetectorRecipe
from sppcls.tasks.detection.selective_search.ridge import fit_ridge
from sppcls.tasks.detection.selective_search.svm import fit_svms

log = logging.getLogger(__name__)


def fit_missing_stages(path: Path, recipe: DetectorRecipe, dataset: DetectionFeatureDataset) -> checkpoints.Checkpoint:
    """Fit the stages of `recipe` that the checkpoint at `path` lacks on `dataset`, and return the spec and weights.

    The file holds a valid detector after each stage.
    """
    device = dataset.network.device
    dataset.network = checkpoints.restore(checkpoints.read(path, mmap=False)).to(device)

    def add_stage(name: str, layer_state: dict[str, Tensor], description: str, **spec_changes: str) -> None:
        state = dataset.network.state_dict() | {f"{name}.{key}": tensor for key, tensor in layer_state.items()}
        spec = dataset.network.get_stored_spec() | spec_changes
        dataset.network = checkpoints.restore({"spec": spec, "state_dict": state}).to(device)
        checkpoints.update(path, dataset.network)
        log.info(f"Fitted the {description}.")

    if recipe.scoring == "svm" and dataset.network.svms is None:
        add_stage("svms", fit_svms(dataset), "SVMs", scoring="svm")
    if recipe.regressor == "ridge" and dataset.network.ridge is None:
        add_stage("ridge", fit_ridge(dataset), "box regressors", regressor="ridge")
    return {"spec": dataset.network.get_stored_spec(), "state_dict": dataset.network.cpu().state_dict()}
