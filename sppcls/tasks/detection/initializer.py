"""Initializing a detector from config keys, from a classifier or from another detector."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sppcls.data.dataset import Dataset
from sppcls.errors import UserError
from sppcls.jobs.initializer import BaseInitializer, check_supports_freezing
from sppcls.models import checkpoint as checkpoints
from sppcls.models.sppnet import build_backbone, check_accepts_full_images
from sppcls.tasks.detection.config import DetectorRunConfig
from sppcls.tasks.detection.feature_dataset import SCALES, count_max_objects
from sppcls.tasks.detection.network import MAX_STRIDE, Detector, DetectorSpec

log = logging.getLogger(__name__)

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
RPN_WIDTH = 128
SEARCH_CONTEXT_LEVELS = (4,)  # an RPN needs none: its receptive field already covers an RoI's context


@dataclass(frozen=True)
class DetectorInitializer(BaseInitializer[DetectorSpec]):
    hidden_state: dict[str, Any] | None = None  # of a classifier's fully connected layers, if their shapes match

    def build_network(self, data: Dataset, **changes: Any) -> Detector:
        """Return a detector for `data`, with `changes` to `spec`."""
        changes["max_detections"] = max(self.spec.max_detections, 2 * count_max_objects(data.train))
        network = super().build_network(data, category_ids=tuple(data.category_ids), **changes)
        if self.hidden_state:
            network.hidden.load_state_dict(self.hidden_state)
        return network


def from_detector(checkpoint: checkpoints.Checkpoint) -> DetectorInitializer:
    """Return an initializer with the detector in `checkpoint` as its source, without its SVMs and ridge regressors."""
    return DetectorInitializer.restore(checkpoint).replace(scoring="softmax", regressor="head")


def from_config(config: DetectorRunConfig) -> DetectorInitializer:
    """Return the initializer of `config.init` or of a new detector, checked at the smallest scale."""
    initializer = _load_source(config, config.init) if config.init else _create_initializer(config)
    check_accepts_full_images(initializer.backbone, min(config.scales or SCALES))
    if blocks := initializer.spec.blocks:
        check_supports_freezing(initializer.backbone, blocks, f"recipe.blocks={blocks}")
    return initializer


def _load_source(config: DetectorRunConfig, path: Path) -> DetectorInitializer:
    if (checkpoint := checkpoints.read(path))["kind"] != DetectorSpec.kind:
        raise UserError(f"init={path} holds a classifier. To use its backbone, give it as checkpoint=….")
    initializer, recipe, proposals = from_detector(checkpoint), config.recipe, config.proposals
    initializer.check_same_architecture(config, DEFAULT_BACKBONE)
    has_rpn = bool(initializer.spec.proposals)
    if has_rpn and config.search_setting:
        raise UserError(f"init={path} has learned proposals, so it cannot be combined with {config.search_setting}.")
    if not has_rpn and (proposals.method == "learned" or recipe.blocks):
        raise UserError(f"init={path} works on selective search. For learned proposals, train without init.")
    return initializer.replace(proposals=proposals.count if has_rpn else 0, blocks=recipe.blocks, nms=recipe.nms)


def _create_initializer(config: DetectorRunConfig) -> DetectorInitializer:
    model, recipe, spp = config.model, config.recipe, config.spp
    default_context = SEARCH_CONTEXT_LEVELS if config.search_setting else ()
    spec = DetectorSpec(
        model.family,
        model.name,
        classes=(),
        levels=tuple(spp.levels or recipe.levels),
        pool="avg" if spp.pool == "auto" else spp.pool,
        hidden=tuple(model.hidden),
        dropout=recipe.dropout,
        context=default_context if recipe.context == "auto" else recipe.context,
        layer_norm=recipe.layer_norm,
        nms=recipe.nms,
    )
    if not config.search_setting:
        spec = replace(spec, proposals=config.proposals.count, width=RPN_WIDTH, blocks=recipe.blocks)
    if config.checkpoint:
        return _transfer_classifier(checkpoints.read(config.checkpoint, kind="classifier"), spec)
    if not model.pretrained:
        log.warning("The backbone has random weights. Set checkpoint=FILE, or use a pretrained timm model.")
    backbone = build_backbone(model.family, model.name, pretrained=model.source, max_stride=MAX_STRIDE)
    return DetectorInitializer(replace(spec, name=backbone.name), backbone)


def _transfer_classifier(checkpoint: checkpoints.Checkpoint, spec: DetectorSpec) -> DetectorInitializer:
    classifier = checkpoints.restore(checkpoint)
    source_spec, weights = classifier.spec, classifier.backbone.state_dict()
    spec = replace(spec, family=source_spec.family, name=source_spec.name, norm=source_spec.norm)
    backbone = spec.build_backbone()
    backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})  # it may end at an earlier stage
    has_same_head = all(getattr(source_spec, key) == getattr(spec, key) for key in ("levels", "pool", "bins", "hidden"))
    is_plain_head = bool(spec.hidden) and not (spec.context or spec.layer_norm or spec.proposals)
    hidden_state = None
    if has_same_head and is_plain_head and backbone.channels == classifier.backbone.channels:
        log.info("Fine-tuning the classifier's fully connected layers.")
        hidden_state = classifier.hidden.state_dict()
    return DetectorInitializer(spec, backbone, None, checkpoints.load_training_fingerprint(checkpoint), hidden_state)
