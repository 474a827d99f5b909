"""`sppcls probe`."""

import logging
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from sppcls.config.schema import FrozenConfig, LoggedConfig, NonEmptyList, UserPath
from sppcls.data.dataset import Dataset
from sppcls.data.split import Split
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.features.feature_cache import FeatureCache
from sppcls.inference.views import MultiViewInference
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.jobs.results import open_logger, publish_report
from sppcls.models import checkpoint as checkpoints
from sppcls.models.sppnet import check_accepts_full_images
from sppcls.reporting.manifest import write_manifest
from sppcls.reporting.statistics import compute_mean_std
from sppcls.tasks.base import Metrics
from sppcls.tasks.classification import initializer, linear_probe
from sppcls.tasks.classification.linear_probe import FeatureExtractor
from sppcls.tasks.classification.report import ClassificationReport

log = logging.getLogger(__name__)

PAPER_SHORT_SIDE = 224
HIDDEN_LAYERS = {"pyramid": 0, "fc6": 1, "fc7": 2}


class Config(LoggedConfig, FrozenConfig):
    checkpoint: UserPath | None
    layer: Literal["pyramid", "fc6", "fc7"]
    protocol: Literal["holdout", "caltech101"]
    splits: PositiveInt
    c: NonEmptyList[PositiveFloat]
    keep_maps: bool

    cross_validates = True


def run(config: Config) -> Metrics:
    """Fit linear SVMs on the frozen features of `config.layer`, write last.ckpt, and return what metrics.json holds."""
    with start_job(config, ["last.ckpt", "metrics.json", "report.html", "manifest.csv"], config.trainer) as job:
        torch.manual_seed(config.seed)
        source = _build_initializer(config)
        short_side, is_holdout = source.spec.short_side, config.protocol == "holdout"
        data = builders.load_dataset(config, "fit" if is_holdout else "pool", short_side, trained_on=source.trained_on)
        network = source.build_network(data, flip=builders.are_labels_flip_invariant(data)).to(job.device).eval()
        feature_cache = FeatureCache(network, job.precision, short_side, config.cache_dir) if config.keep_maps else None
        extractor = FeatureExtractor(MultiViewInference(network, job.precision), config.cache_dir, feature_cache)
        source_images = source.trained_on or TrainingSetFingerprint.from_parts()
        with open_logger(config, job, "probe", config.model_dump(mode="json")) as logger:
            if is_holdout:
                train_split, report = data.train, _run_holdout(extractor, data, config)
            else:
                train_split, report = _run_caltech(extractor, data, config, source_images)
            (trained_on := TrainingSetFingerprint.from_parts(source_images, train_split)).save(job.output_dir)
            checkpoints.write(checkpoints.pack(network, trained_on), job.output_dir / "last.ckpt")
            if is_holdout:
                write_manifest(data, job.output_dir)
            report.metrics.update(data.summarize())
            return publish_report(report, job, config, logger)


def _build_initializer(config: Config) -> initializer.ModelInitializer:
    """Return the initializer of the network, truncated after `config.layer`."""
    depth, spp, model = HIDDEN_LAYERS[config.layer], config.spp, config.model
    if config.checkpoint:
        source = initializer.from_checkpoint(config.checkpoint, model)
        if spp.levels:
            if depth:
                raise UserError(f"layer={config.layer} was trained on the checkpoint's pyramid. Remove spp.levels.")
            pool = initializer.choose_pool(spp, source.backbone)
            source = source.replace(levels=tuple(spp.levels), pool=pool, bins=spp.bins)
        elif spp.pool not in ("auto", source.spec.pool) or spp.bins not in ("adaptive", source.spec.bins):
            raise UserError("To change a checkpoint's pyramid, give spp.levels too.")
    else:
        if not model.pretrained:
            log.warning("The backbone has random weights. Give checkpoint=FILE or a pretrained timm model.")
        source = initializer.from_model(model, spp, config.short_side or PAPER_SHORT_SIDE)
        source = source.replace(hidden=(), short_side=PAPER_SHORT_SIDE)
    spec = source.spec
    if depth > len(spec.hidden):
        raise UserError(f"layer={config.layer} needs a checkpoint with {depth} hidden layer(s). Use layer=pyramid.")
    short_side = config.short_side or spec.short_side
    check_accepts_full_images(source.backbone, short_side)
    sizes = {"short_side": short_side, "crop_size": spec.get_crop_size(short_side)}
    return source.replace(hidden=spec.hidden[:depth], normalise_features=True, **sizes)


def _fit_probe(extractor: FeatureExtractor, pooled: torch.Tensor, split: Split, config: Config) -> float:
    if config.layer == "pyramid":  # hidden layers keep the standardization that they were trained with
        extractor.fit_standardization(pooled)
    return linear_probe.fit_probe(extractor, pooled, split, config.c, config.seed)


def _build_report(extractor: FeatureExtractor, scored: dict[str, tuple[Split, torch.Tensor]]) -> ClassificationReport:
    """Return the report of the splits in `scored`, each with its pooled features. The first is the primary split."""
    network, splits = extractor.network, {name: split for name, (split, _) in scored.items()}
    predictions = {name: {"full": extractor.predict_top_k(pooled)} for name, (_, pooled) in scored.items()}
    primary, *test = (
        network.task.compute_view_metrics(predictions[name], network.task.get_targets(splits[name])) for name in scored
    )
    return ClassificationReport(primary | ({"test": test[0]} if test else {}), splits, predictions, network)


def _run_holdout(extractor: FeatureExtractor, data: Dataset, config: Config) -> ClassificationReport:
    c = _fit_probe(extractor, extractor.extract_pooled(data.train), data.train, config)
    log.info(f"Cross-validation on the training images chose C = {c:g}.")
    names = [data.scored_name, *["test"] * bool(data.test)]
    scored = {name: (data.splits[name], extractor.extract_pooled(data.splits[name])) for name in names}
    report = _build_report(extractor, scored)
    report.metrics["c"] = c
    return report


def _run_caltech(
    extractor: FeatureExtractor, data: Dataset, config: Config, source_images: TrainingSetFingerprint
) -> tuple[Split, ClassificationReport]:
    """Return the last random split's training set and report, whose headline metrics are means over all splits."""
    task, records = extractor.network.task, []
    is_overlap = source_images.find_overlap(data.train, config.cache_dir, config.data.screen)
    splits = list(linear_probe.draw_caltech_splits(data.train, is_overlap, data.classes, config.splits, config.seed))
    used = np.unique(np.concatenate([indices for split in splits for indices in split]))
    pooled = extractor.extract_pooled(data.train.select(used))
    for train, test in splits:
        c = _fit_probe(extractor, pooled[used.searchsorted(train)], data.train.select(train), config)
        report = _build_report(extractor, {"test": (data.train.select(test), pooled[used.searchsorted(test)])})
        metrics = report.metrics["views"]["full"]
        records.append({"c": c, **{name: metrics[name] for name in task.headlines}})
        log.info(f"Split {len(records)}/{config.splits}: C = {c:g}, {task.monitor} {metrics[task.monitor]:.1%}")
    for name in task.headlines:
        statistics = compute_mean_std([record[name] for record in records])
        metrics.update({name: statistics["mean"], f"{name}_std": statistics["std"]})
    report.metrics["splits"] = records
    return data.train.select(train), report
