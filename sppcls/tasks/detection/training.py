"""A detector's training run.

Proposals and features are cached in `cache_dir`, and each later stage in last.ckpt, so a resumed run repeats none.
"""

import math
from typing import Any

from sppcls.config.resolve_auto import replace_settings
from sppcls.data.dataset import Dataset
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.jobs.training_run import TrainingRun
from sppcls.models import checkpoint as checkpoints
from sppcls.tasks.detection.config import DetectorRunConfig
from sppcls.tasks.detection.feature_dataset import DetectionFeatureDataset, choose_scale, select_images_with_objects
from sppcls.tasks.detection.initializer import from_config, from_detector
from sppcls.tasks.detection.module import DetectionModule
from sppcls.tasks.detection.network import Detector
from sppcls.tasks.detection.recipe import NEW_LAYERS_LR, TUNING_LR
from sppcls.tasks.detection.report import DetectionReport
from sppcls.tasks.detection.validator import DetectionValidator

VALIDATION_FRACTION = 0.1  # of the training time. Evaluating an image takes about as long as training on it


class DetectorRun(TrainingRun[DetectorRunConfig]):
    command = "train-detector"
    invariant_groups = frozenset({"checkpoint", "model", "spp", "scales", "proposals", "recipe", "seed"})

    def resolve(self, requested: DetectorRunConfig) -> tuple[DetectorRunConfig, Detector, Dataset, Any]:
        """Every check precedes the feature extraction and the selective search, which may take an hour."""
        state, recipe = self.state, requested.recipe
        initializer = from_detector(checkpoints.read(state.path, mmap=False)) if state.saved else from_config(requested)
        trained_on = _load_source_fingerprint(requested) if state.saved else initializer.trained_on
        data = self.load_dataset(requested, "fit", None, initializer, trained_on)
        if requested.early_stopping and data.scored_name != "val":
            raise UserError("early_stopping needs validation images. Set data.split=val, or add a val split.")
        method = initializer.spec.method
        defaults = {
            "proposals.method": lambda: method.name,
            "recipe.lr": lambda: TUNING_LR if initializer.hidden_state else NEW_LAYERS_LR,
            "recipe.windows": lambda: method.roi_count,
            "recipe.context": lambda: initializer.spec.context,
        }
        config, batch_size = self.resolve_auto(requested, defaults), requested.data.batch_size or recipe.images
        default_epochs = recipe.get_epoch_count(len(data.train), batch_size * self.job.distributed.world_size)
        default_epochs = (method.demo_epochs if config.data.is_demo else None) or default_epochs
        epoch_count = state.resolve_epoch_count(config.trainer.max_epochs, default_epochs)

        if state.saved:
            network = Detector(initializer.spec, initializer.backbone)
        else:
            changes = method.resolve_spec(initializer, data, config)
            inherited_scales = initializer.spec.scales if initializer.source_model else None
            scales = config.scales or inherited_scales or [choose_scale(data)]
            network = initializer.build_network(data, scales=tuple(sorted(set(scales))), **changes)
        # Trained layers expect the features without a new standardization.
        self._fits_standardization = not (initializer.hidden_state or initializer.source_model)
        spec = network.spec
        settings = {"trainer.max_epochs": epoch_count, "data.batch_size": batch_size, "scales": list(spec.scales)}
        settings |= {"spp.levels": list(spec.levels), "model.family": spec.family, "model.name": spec.name}
        settings |= {} if spec.method.density is None else {"proposals.density": spec.density}
        return replace_settings(config, settings), network, data, initializer.trained_on

    def build_module(
        self, config: DetectorRunConfig, network: Detector, data: Dataset, trained_on: TrainingSetFingerprint
    ) -> DetectionModule:
        job, batch_size = self.job, config.data.batch_size or 0
        dataset = DetectionFeatureDataset(network.to(job.device), data.train, job.precision, config.cache_dir)
        dataset.fill_caches(job.distributed)
        job.distributed.barrier()
        if self._fits_standardization:
            network.map_mean[:], network.map_std[:] = dataset.compute_channel_statistics()
        split, image_limit = data.scored, config.get_validation_limit(len(data.scored), batch_size)
        if 0 < image_limit < len(split):
            split = select_images_with_objects(split, image_limit)
        validator = DetectionValidator(
            network,
            data,
            job.distributed,
            split if data.scored_name == "val" else None,
            self.signals.should_stop,
            trained_on,
            self.state.load_best_checkpoint(),
            job.precision,
            config.cache_dir,
        )
        return DetectionModule(dataset, config.recipe, batch_size, config.seed, validator, config.early_stopping)

    def get_validation_period(self, config: DetectorRunConfig, data: Dataset) -> int:
        return math.ceil(len(data.scored) / (VALIDATION_FRACTION * len(data.train)))

    def describe_model(self, config: DetectorRunConfig, network: Detector) -> str:
        name, scales = network.spec.name, ", ".join(map(str, network.spec.scales))
        return f"{name} at short side {scales} with levels {config.spp.levels}, recipe {config.recipe.name}"

    def evaluate(self, config: DetectorRunConfig, module: Any) -> tuple[Detector, DetectionReport]:
        network = module.method.fit_last_stages(module, self.state.path)
        results = module.validator.run_final_evaluation(network, module.progress.epochs[-1]["epoch"])
        results.metrics["split"] = module.validator.data.scored_name
        return network, DetectionReport(results)


def _load_source_fingerprint(config: DetectorRunConfig) -> TrainingSetFingerprint | None:
    """Return the training images of the checkpoint that a resumed run was initialized from, if it still exists."""
    if (path := config.init or config.checkpoint) and path.exists():
        return checkpoints.load_training_fingerprint(checkpoints.read(path))
    return None
