"""`sppcls audit`."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from sppcls.config.schema import DeviceConfig, FrozenConfig
from sppcls.data import splitting
from sppcls.data.quality import deduplication
from sppcls.data.split import Split
from sppcls.errors import UserError
from sppcls.features.feature_cache import FeatureCache
from sppcls.inference.views import MultiViewInference
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.models.sppnet import FEATURE_NORM, check_accepts_full_images
from sppcls.reporting.audit import AuditReport, Suspect
from sppcls.runtime.atomic import write_json, write_text
from sppcls.tasks.base import Metrics
from sppcls.tasks.classification import audit, initializer
from sppcls.tasks.classification.linear_probe import FeatureExtractor
from sppcls.tasks.classification.task import ClassificationTask

log = logging.getLogger(__name__)


class Config(FrozenConfig):
    trainer: DeviceConfig
    short_side: int = Field(ge=16, le=4096)
    folds: Annotated[int, Field(ge=2, le=100)]


def run(config: Config) -> Metrics:
    """Write the label errors, near-duplicates and outliers of `config.data`, and return what audit.json holds."""
    with start_job(config, ["audit.json", "report.html"], config.trainer) as job:
        torch.manual_seed(config.seed)
        short_side = config.short_side
        model_initializer = initializer.from_model(config.model, config.spp, short_side)
        model_initializer = model_initializer.replace(hidden=(), short_side=short_side, normalise_features=True)
        check_accepts_full_images(model_initializer.backbone, short_side)
        data = builders.load_dataset(config, "audit", short_side)
        split, network = data.train, model_initializer.build_network(data).to(job.device).eval()
        strata = splitting.get_strata(split.samples, data.classes)
        folds = splitting.assign_folds(split.group_ids, strata, config.folds, config.seed)
        if not folds.any():
            raise UserError(f"{data.root} has too few distinct images or groups to check one against another.")
        feature_cache = FeatureCache(network, job.precision, short_side, config.cache_dir)  # speeds up a repeated audit
        extractor = FeatureExtractor(MultiViewInference(network, job.precision), config.cache_dir, feature_cache)
        extractor.fit_standardization(pooled := extractor.extract_pooled(split))
        features = extractor.to_solver_device(extractor.extract_pre_logits(pooled).div_(FEATURE_NORM))
        del pooled
        outlier_indices, distances = audit.find_outliers(features, split.group_ids)
        outliers = list(zip(outlier_indices.tolist(), distances.tolist(), strict=True))
        suspects = _find_label_errors(features, split, network.task, folds, config.cache_dir)
        report = AuditReport(split, suspects, _find_duplicate_groups(split, config.cache_dir), outliers)
        findings = report.to_dict() | data.summarize()
        write_json(job.output_dir / "audit.json", findings)
        write_text(job.output_dir / "report.html", report.render_html())
        print(report.render_text())
        log.info(f"The report with thumbnails is {job.output_dir / 'report.html'}")
        return findings


def _find_label_errors(
    features: torch.Tensor, split: Split, task: ClassificationTask, folds: np.ndarray, cache_dir: Path
) -> list[Suspect]:
    """Return the images whose out-of-fold prediction differs from their label, by descending label-error score."""
    targets = task.get_targets(split)
    scores = audit.compute_out_of_fold_scores(features, targets, task, folds, cache_dir)
    error_scores, suggested = task.score_label_errors(scores, targets)

    def format_labels(target: np.ndarray) -> str:
        return "; ".join(task.get_class_names(target))

    return [
        Suspect(index, format_labels(targets[index]), format_labels(suggested[index]), float(error_scores[index]))
        for index in np.argsort(-error_scores, kind="stable").tolist()
        if np.any(suggested[index] != targets[index])
    ]


def _find_duplicate_groups(split: Split, cache_dir: Path) -> list[list[int]]:
    """Return the image indices of each group of near-duplicates. Groups with conflicting labels come first."""
    pairs, groups = deduplication.find_duplicate_pairs(split, cache_dir), defaultdict(list)
    edges = zip(pairs.first, pairs.second, strict=True)
    group_ids = splitting.compute_group_ids(split.digests, [None] * len(split), edges)
    for index, group_id in enumerate(group_ids.tolist()):
        groups[group_id].append(index)
    duplicates = [indices for indices in groups.values() if len(indices) > 1]
    return sorted(duplicates, key=lambda indices: len({split.samples[i].annotations for i in indices}) == 1)
