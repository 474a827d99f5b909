"""Builds data sets and predictors from config keys, for the commands that share them."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from sppcls.config.schema import CheckpointsConfig, DataConfig, DataJobConfig
from sppcls.data.dataset import Dataset
from sppcls.data.decoding.pixel_range import PixelRange
from sppcls.data.demo import ensure_demo
from sppcls.data.image_cache_builder import ImageCacheBuilder
from sppcls.data.options import AnnotationKind, DataOptions
from sppcls.data.packed import explain_cache_errors
from sppcls.data.quality.flip_check import find_flip_sensitive_classes
from sppcls.data.sampler import group_by_aspect
from sppcls.data.split import Split
from sppcls.data.split_selection import DatasetPurpose
from sppcls.data.training_fingerprint import TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.inference.predictor import InferenceOptions, Predictor
from sppcls.jobs.job_context import JobContext
from sppcls.models import checkpoint as checkpoints
from sppcls.models.backbones.custom import CustomBackbone
from sppcls.reporting.terminal import describe_data
from sppcls.tasks import get_task_type
from sppcls.training.normalization import do_groups_predict_labels

if TYPE_CHECKING:
    from sppcls.data.builder import PinnedTraining

log = logging.getLogger(__name__)

TRAINING_OVERLAP_REASON = "the checkpoint was trained on it, or on a duplicate (data.screen=false keeps duplicates)"
EVAL_OVERLAP_REASON = "the checkpoint was trained on it, or on a duplicate (include_trained=true keeps it)"
MAX_SAMPLED_IMAGES = 20_000  # from which `find_flip_sensitive_classes` draws a smaller sample
DETECTOR_CHECK_SIZE = 64  # pixels. A detector decodes the files again, so its image cache only validates them


def load_dataset(
    config: DataJobConfig,
    purpose: DatasetPurpose,
    short_side: int | None,
    classes: Sequence[str] | None = None,
    mapping: PixelRange | None = None,
    trained_on: TrainingSetFingerprint | None = None,
    pinned: "PinnedTraining | None" = None,
) -> Dataset:
    """Build the data set of `config.data` for `purpose`, cached at `short_side` (None for boxes), and log its summary.

    `classes` and the pixel range `mapping` are a checkpoint's, and `pinned` is a resumed run's. Images that overlap
    `trained_on` are excluded from the scored splits.
    """
    from sppcls.data.builder import build_dataset  # a slow import, which prediction does not need

    boxes, options = short_side is None, resolve_data_options(config)
    store = "files" if boxes else config.data.store
    if options.task and AnnotationKind(options.task).has_boxes != boxes:
        raise UserError(f"data.task={config.data.task} does not apply to this command or checkpoint. Remove it.")
    cache = ImageCacheBuilder(config.cache_dir, short_side or DETECTOR_CHECK_SIZE, store)
    data = build_dataset(options, cache, purpose, boxes=boxes, classes=classes, mapping=mapping, pinned=pinned)
    if config.data.task:  # several tasks may read one kind of annotations
        data.task = config.data.task
    for name, split in list(data.splits.items()):
        if trained_on and (name != "train" or purpose == "score"):
            overlap = np.flatnonzero(trained_on.find_overlap(split, config.cache_dir, options.screen)).tolist()
            if len(overlap) == len(split) and name == data.scored_name:
                remedy = "include_trained=true scores them." if purpose == "score" else "Give it other images."
                raise UserError(f"The checkpoint was trained on all of the scored images of {data.root}. {remedy}")
            data.exclude(
                name, dict.fromkeys(overlap, EVAL_OVERLAP_REASON if purpose == "score" else TRAINING_OVERLAP_REASON)
            )
    for line in filter(None, [*describe_data(data.summarize()), data.pixel_range.describe()]):
        log.info(line)
    return data


def resolve_data_options(config: DataJobConfig) -> DataOptions:
    """Return `config.data` with its root: the given one, a manifest's, a table's directory, or a built-in data set."""
    return config.data.to_options(_resolve_root(config.data, config.cache_dir))


def _resolve_root(data: DataConfig, cache_dir: Path) -> Path:
    if data.root is not None:
        return data.root
    if data.labels:
        from sppcls.data.annotations import manifest

        directory = data.labels[0].absolute().parent
        if path := manifest.find_manifest(data.to_options(directory)):
            return directory / (manifest.get_setting(manifest.read_rows(path), "root", path) or "")
        return directory
    if data.is_demo:
        log.info("Using the built-in demo, which is synthetic. For your own images, add data.root=DIRECTORY.")
        return ensure_demo(cache_dir)
    from torchvision.datasets import Imagenette

    root = cache_dir / "imagenette2-320"
    with explain_cache_errors(cache_dir), FileLock(cache_dir / "imagenette.lock"):
        if not root.exists():
            download_dir = cache_dir / ".imagenette.partial"
            shutil.rmtree(download_dir / root.name, ignore_errors=True)
            try:
                Imagenette(download_dir, size="320px", download=True)
            except (OSError, RuntimeError) as error:
                raise UserError(f"Cannot download Imagenette ({error}). Give a copy of it as data.root.") from error
            (download_dir / root.name).rename(root)
            shutil.rmtree(download_dir)
    return root


def are_labels_flip_invariant(data: Dataset) -> bool:
    """Return whether no horizontal flip maps one class of `data` to another, which resolves `augment.flip=auto`."""
    split, labels = _sample_training_labels(data)
    pair = find_flip_sensitive_classes(lambda index: split.image_cache.read_cached(split.rows[index]), labels)
    if pair:
        log.info(f"No flips: mirroring turns {data.classes[pair[0]]} into {data.classes[pair[1]]}.")
    else:
        log.info("Flips are allowed: mirroring turns no class into another.")
    return pair is None


def do_shapes_predict_labels(data: Dataset) -> bool:
    """Return whether the label distribution of `data` differs between aspect-ratio buckets."""
    split, labels = _sample_training_labels(data)
    height, width = split.original_shapes.T
    return do_groups_predict_labels([members for members, _ in group_by_aspect(width / height)], labels)


def _sample_training_labels(data: Dataset) -> tuple[Split, np.ndarray]:
    """Return an evenly spaced sample of the training images, and their (N, classes) multi-hot labels."""
    split, task = data.train.subsample_evenly(MAX_SAMPLED_IMAGES), get_task_type(data.task)(tuple(data.classes))
    return split, task.to_signed_multi_hot(task.get_targets(split)) > 0


def build_predictor(config: CheckpointsConfig, loaded: list[checkpoints.Checkpoint], job: JobContext) -> Predictor:
    """Return the predictor of the `loaded` checkpoints on the device of `job`, under the keys of `config`."""
    networks = []
    for checkpoint in loaded:
        backbone = None if config.backbone is None else CustomBackbone(config.backbone)
        networks.append(checkpoints.restore(checkpoint, backbone).to(job.device))
    return networks[0].task.build_predictor(networks, InferenceOptions.from_config(config, job.precision))
