"""A classifier's training run: its config, the resolution of its defaults, and its module."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from sppcls.config.resolve_auto import replace_settings
from sppcls.config.schema import RunConfig, SamplerConfig, Views
from sppcls.data.augment import Augmentation
from sppcls.data.batches import TrainingLoader
from sppcls.data.dataset import Dataset
from sppcls.data.decoding.resize import get_full_shape
from sppcls.data.sampler import MultiSizeSampler
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.features.feature_cache import FeatureCache
from sppcls.features.loader import CachedFeatureLoader
from sppcls.inference.views import MultiViewInference, View
from sppcls.jobs import builders
from sppcls.jobs.initializer import check_supports_freezing
from sppcls.jobs.job_context import JobContext
from sppcls.jobs.training_run import TrainingRun
from sppcls.models.sppnet import SPPNet, check_accepts_full_images, check_bins, measure_map_shapes
from sppcls.tasks.classification.head_fitting import HeadFitter
from sppcls.tasks.classification.initializer import ModelInitializer, from_checkpoint, from_model
from sppcls.tasks.classification.linear_probe import FeatureExtractor
from sppcls.tasks.classification.module import ClassificationModule
from sppcls.tasks.classification.report import ClassificationReport
from sppcls.tasks.classification.unused_augmentation import UnusedAugmentPolicy, check_unused_augmentation
from sppcls.tasks.classification.validator import ClassificationValidator
from sppcls.training.normalization import NormFreezing
from sppcls.training.recipe import Recipe
from sppcls.training.regularization import get_default_regularization

log = logging.getLogger(__name__)

DEMO_EPOCHS = 6
TRANSFORMER_LAYER_DECAY = 0.65
MIN_SHORT_SIDE = 112  # pixels, to which even the smallest images are upsampled
SMALL_SET_SIZE = 10_000  # training images, below which a run from scratch suggests pretrained weights


class ClassifierRunConfig(RunConfig):
    sampler: SamplerConfig
    recipe: Recipe
    augment: Augmentation
    views: Views
    unused_augment: UnusedAugmentPolicy = "warn"  # so that a saved config.yaml without the key still runs

    out_of_memory_hint = "Lower data.batch_size (trainer.accumulate_grad_batches compensates for it) or sampler.sizes."

    def get_batch_size(self, image_count: int, world_size: int) -> int:
        """Return the batch size per device, for `image_count` training images on `world_size` devices."""
        recipe, accumulation = self.recipe, self.trainer.accumulate_grad_batches
        batch_size = self.data.batch_size or recipe.get_batch_size(image_count, world_size, accumulation)
        if recipe.batch_is_global and batch_size * world_size * accumulation != recipe.batch_size:
            raise UserError(
                f"recipe={recipe.name} fixes the global batch: data.batch_size × devices × "
                f"trainer.accumulate_grad_batches must equal recipe.batch_size ({recipe.batch_size})."
            )
        return batch_size


class ClassifierRun(TrainingRun[ClassifierRunConfig]):
    command = "train"
    invariant_groups = frozenset({"model", "spp", "sampler", "recipe", "augment", "seed"})

    def resolve(self, requested: ClassifierRunConfig) -> tuple[ClassifierRunConfig, SPPNet, Dataset, Any]:
        recipe, state, world_size = requested.recipe, self.state, self.job.distributed.world_size
        self._saved_overrides: dict[str, Any] = {}
        if recipe.stored_maps:
            self._saved_overrides = check_unused_augmentation(
                requested.augment, recipe.name, requested.unused_augment, state.saved_invariants
            )
        default_epochs = min(recipe.epochs, DEMO_EPOCHS) if requested.data.is_demo else recipe.epochs
        epoch_count = state.resolve_epoch_count(requested.trainer.max_epochs, default_epochs)
        initializer = self._build_initializer(requested)
        short_side = max(requested.sampler.short_side, initializer.spec.short_side)
        data = self.load_dataset(requested, "train", short_side, initializer, initializer.trained_on)
        _suggest_pretrained_model(requested, len(data.train))

        batch_size, epochs = (
            requested.get_batch_size(len(data.train), world_size),
            state.get_planned_epochs(epoch_count),
        )
        regularization = get_default_regularization(epochs, epochs * len(data.train) // (batch_size * world_size))
        defaults = {
            "spp.pool": lambda: initializer.spec.pool,
            "recipe.freeze_norm": lambda: _choose_norm_freezing(requested, data),
            "recipe.layer_decay": lambda: TRANSFORMER_LAYER_DECAY if initializer.backbone.patch else 1.0,
            "recipe.dropout": lambda: regularization.dropout,
            "recipe.mix": lambda: regularization.mix,
            "recipe.average": lambda: regularization.average,
            "augment.flip": lambda: builders.are_labels_flip_invariant(data),
            "augment.area": lambda: regularization.area,
            "augment.saturation": lambda: regularization.saturation,
        }
        levels = list(initializer.spec.levels)
        settings = {"trainer.max_epochs": epoch_count, "data.batch_size": batch_size, "spp.levels": levels}
        config = replace_settings(self.resolve_auto(requested, defaults), settings)
        network = initializer.source_model if state.saved else _build_network(config, initializer, data)
        return config, network, data, initializer.trained_on

    def _build_initializer(self, config: ClassifierRunConfig) -> ModelInitializer:
        """Return the initializer of the saved run, `config.init` or a new model, checked at the training sizes."""
        model, recipe, sizes = config.model, config.recipe, config.sampler.sizes
        if self.state.saved:
            initializer = from_checkpoint(self.state.path, model)
            initializer = initializer if config.init else replace(initializer, trained_on=None)
        else:
            if config.init:
                initializer = from_checkpoint(config.init, model)
                initializer.check_same_architecture(config, default_name="zf")
            else:
                initializer = from_model(model, config.spp, max(sizes), recipe.norm)
            short_side = config.sampler.short_side
            initializer = initializer.replace(crop_size=max(sizes), short_side=short_side, recipe=recipe.name)
        backbone, spec = initializer.backbone, initializer.spec
        check_bins(measure_map_shapes(backbone, [(size, size) for size in sizes]), spec.levels, spec.bins)
        check_accepts_full_images(backbone, spec.short_side)
        if recipe.blocks:
            check_supports_freezing(backbone, recipe.blocks, f"recipe.blocks={recipe.blocks}")
        return initializer

    def build_module(
        self, config: ClassifierRunConfig, network: SPPNet, data: Dataset, trained_on: TrainingSetFingerprint
    ) -> ClassificationModule:
        recipe, job, state, sampler = config.recipe, self.job, self.state, self._build_sampler(config, network, data)
        _check_shapes(network, sampler, data)
        state.record_invariants(
            {"validation_data": network.task.compute_fingerprint(data.scored), "batches_per_epoch": len(sampler)}
        )
        network.to(job.device).train()
        if recipe.blocks is not None:
            network.backbone.freeze_below(recipe.blocks)
        cache = None
        if recipe.stored_maps:
            cache = FeatureCache(network, job.precision, network.spec.short_side, config.cache_dir, recipe.blocks or 0)
            cache.fill(data.train.select(np.arange(job.distributed.rank, len(data.train), job.distributed.world_size)))
            job.distributed.barrier()
        extractor = FeatureExtractor(MultiViewInference(network, job.precision), config.cache_dir, cache)
        head_fitter = HeadFitter(extractor, data.train, is_inherited=config.init is not None)
        if recipe.fit_head and not state.saved:
            head_fitter.fit_head()
            job.distributed.broadcast_buffers(network)

        cheap_views: list[View] = ["center", "full"]
        image_limit = config.get_validation_limit(len(data.scored), sampler.batch_size)
        validator = ClassificationValidator(
            network,
            data,
            job.distributed,
            data.scored.subsample_evenly(image_limit or len(data.scored)),
            self.signals.should_stop,
            trained_on,
            state.load_best_checkpoint(),
            head_fitter,
            views=[view for view in cheap_views if view in config.views] or ["full"],
            batch_size=sampler.batch_size,
        )
        targets = network.task.get_targets(data.train)
        loader = (
            CachedFeatureLoader(data.train, targets, sampler, cache, recipe.cells)
            if cache
            else TrainingLoader(data.train, targets, sampler, config.augment, job.device)
        )
        disable_reason = get_cuda_graph_disable_reason(config, job)
        return ClassificationModule(recipe, loader, validator, disable_reason, config.early_stopping)

    def _build_sampler(self, config: ClassifierRunConfig, network: SPPNet, data: Dataset) -> MultiSizeSampler:
        distributed, (heights, widths) = self.job.distributed, data.train.original_shapes.T
        if len(data.train) < distributed.world_size:
            raise UserError(f"{len(data.train)} training images are too few for {distributed.world_size} devices.")
        return MultiSizeSampler(
            len(data.train),
            config.data.batch_size or 0,
            [network.spec.short_side] if config.recipe.stored_maps else config.sampler.sizes,
            schedule=config.sampler.schedule,
            epochs=self.state.get_planned_epochs(config.trainer.max_epochs or 0),
            aspects=widths / heights if config.sampler.keep_aspect else None,
            seed=config.seed,
            rank=distributed.rank,
            world_size=distributed.world_size,
        )

    def get_validation_period(self, config: ClassifierRunConfig, data: Dataset) -> int:
        return config.recipe.get_validation_period(len(data.train), len(data.scored))

    def describe_model(self, config: ClassifierRunConfig, network: SPPNet) -> str:
        model = f"{network.spec.name} with levels {config.spp.levels}"
        return f"{model}, recipe {config.recipe.name}, batch size {config.data.batch_size}"

    def get_saved_config(self, config: ClassifierRunConfig) -> ClassifierRunConfig:
        return replace_settings(super().get_saved_config(config), self._saved_overrides)

    def evaluate(self, config: ClassifierRunConfig, module: Any) -> tuple[SPPNet, ClassificationReport]:
        validator = module.validator
        metrics, predictions = validator.run_final_evaluation(module.progress.epochs[-1]["epoch"], config.views)
        return module.network, ClassificationReport(metrics, validator.data.splits, predictions, module.network)


def get_cuda_graph_disable_reason(config: ClassifierRunConfig, job: JobContext) -> str | None:
    """Return why `job` cannot replay the step of `config` as CUDA graphs, or None if it can."""
    reasons = {
        "they need CUDA": job.device.type != "cuda",
        "trainer.cuda_graphs=false": not config.trainer.cuda_graphs,
        "the shapes of cached features are not planned": config.recipe.stored_maps,
        "float16 loss scaling synchronizes with the host": job.precision == "16-mixed",
        "trainer.accumulate_grad_batches is above 1": config.trainer.accumulate_grad_batches > 1,
        "trainer.sync_batchnorm=true": job.distributed.world_size > 1 and config.trainer.sync_batchnorm,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _suggest_pretrained_model(config: ClassifierRunConfig, image_count: int) -> None:
    has_weights = config.model.pretrained or config.init or config.model.module is not None
    if not has_weights and image_count < SMALL_SET_SIZE:
        log.info(f"Training from scratch on only {image_count:,} images. model=pretrained is usually more accurate.")


def _choose_norm_freezing(config: ClassifierRunConfig, data: Dataset) -> NormFreezing:
    if not config.sampler.keep_aspect:
        return False
    return config.model.pretrained or (builders.do_shapes_predict_labels(data) and "running")


def _build_network(config: ClassifierRunConfig, initializer: ModelInitializer, data: Dataset) -> SPPNet:
    if config.sampler.enlarge:
        multiple, spec = initializer.backbone.patch or 1, initializer.spec
        limit = max(MIN_SHORT_SIDE, config.sampler.enlarge * np.median(data.train.original_shapes.min(axis=1)))
        short_side = min(spec.short_side, multiple * round(limit / multiple))
        initializer = initializer.replace(short_side=short_side, crop_size=spec.get_crop_size(short_side))
    network = initializer.build_network(data, dropout=config.recipe.dropout, flip=config.augment.flip)
    initializer.initialize_for_training(network, data.train)
    return network


def _check_shapes(network: SPPNet, sampler: MultiSizeSampler, data: Dataset) -> None:
    """Try each shape that the backbone or `spp.bins=caffe` could reject, so that no later epoch fails."""
    spec, sizes = network.spec, sampler.sizes
    shapes = {min(sampler.get_shapes(min(sizes)), key=min)}
    if spec.bins == "caffe":
        possible_sizes = sizes if sampler.schedule == "alternate" else range(min(sizes), max(sizes) + 1)
        shapes = {shape for size in possible_sizes for shape in sampler.get_shapes(size)}
        for split in filter(None, (data.scored, data.test)):
            shapes |= {get_full_shape(tuple(shape), spec.short_side) for shape in split.original_shapes.tolist()}
    check_bins(measure_map_shapes(network.backbone, shapes), spec.levels, spec.bins)
