"""The checkpoint format: tensors and plain containers only, so that loading never runs code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sppcls.data.quality.perceptual_hash import SIGNATURE_BYTES
from sppcls.data.training_fingerprint import ImageRecord, TrainingSetFingerprint
from sppcls.errors import UserError
from sppcls.models.backbones.base import Backbone
from sppcls.models.migrations import FORMAT_VERSION, migrate_checkpoint
from sppcls.models.sppnet import SPPBase
from sppcls.runtime.atomic import open_atomic
from sppcls.tasks import get_task_type

# Keys that `read` adds and `write` omits: the file's directory, and its format version before any migration.
DIRECTORY, STORED_VERSION = "directory", "stored_version"

Checkpoint = dict[str, Any]


def pack(network: SPPBase, trained_on: TrainingSetFingerprint) -> Checkpoint:
    """Return a self-contained checkpoint of `network`, with the image digests of `trained_on`."""
    return {
        "format_version": FORMAT_VERSION,
        "kind": network.spec.kind,
        "spec": network.get_stored_spec(),
        "state_dict": network.state_dict(),
        "trained_on": torch.from_numpy(trained_on.digests.view(np.int64)),
    }


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path` atomically."""
    stored = {key: value for key, value in checkpoint.items() if key not in (DIRECTORY, STORED_VERSION)}
    with open_atomic(path) as file:
        torch.save(_to_cpu(stored), file)


def update(path: Path, network: SPPBase) -> None:
    """Replace the network in the checkpoint at `path` with `network`, keeping the training state."""
    checkpoint = read(path, mmap=False)
    write(checkpoint | pack(network, load_training_fingerprint(checkpoint)), path)


def _to_cpu(content: Any) -> Any:
    """Return `content` with its tensors on the CPU, so that a plain `torch.load` works on any machine."""
    if isinstance(content, dict):
        return {key: _to_cpu(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(_to_cpu, content))
    return content.cpu() if isinstance(content, torch.Tensor) else content


def read(path: Path, mmap: bool = True, kind: str | None = None) -> Checkpoint:
    """Return the checkpoint at `path`, migrated to the current format. Raises UserError for an invalid file.

    With `mmap`, tensors are read on first use, so inference never reads the optimizer state.
    `kind` is the `ModelSpec.kind` that the caller needs, if it needs one.
    """
    if not path.is_file():
        candidates = [path / name for name in ("best.ckpt", "last.ckpt") if (path / name).is_file()]
        hint = f" Did you mean {candidates[0]}?" if candidates else ""
        raise UserError(f"checkpoint={path} is not a file.{hint}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise UserError(f"{path} is damaged, unreadable, or not an sppcls checkpoint.") from error
    if not isinstance(checkpoint, dict) or not {"format_version", "spec"} <= checkpoint.keys():
        raise UserError(f"{path} is not an sppcls checkpoint.")
    if (version := checkpoint["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade.")
    checkpoint = migrate_checkpoint(checkpoint)
    if kind and checkpoint["kind"] != kind:
        raise UserError(f"{path} holds a {checkpoint['kind']}, where a {kind} is needed.")
    return checkpoint | {DIRECTORY: path.resolve().parent, STORED_VERSION: version}


def restore(checkpoint: Checkpoint, backbone: Backbone | None = None) -> Any:
    """Return the network of `checkpoint`, in eval mode on the CPU. `backbone` is required only for a custom one."""
    network_type = get_task_type(checkpoint["spec"]["task"]).resolve_part("network")
    spec, calibration = network_type.parse_stored_spec(checkpoint["spec"])
    with torch.random.fork_rng(devices=[]):  # preserves the caller's RNG state
        backbone = backbone or spec.build_backbone()
    with torch.device("meta"):  # initializing the head would take longer than loading it
        network = network_type(spec, backbone)
    network.calibration = calibration
    # Copied, so that the network does not hold the file open while a run replaces it.
    weights = {name: tensor.clone() for name, tensor in checkpoint["state_dict"].items()}
    try:
        network.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise UserError(f"The checkpoint's weights do not fit a {backbone.name}: {str(error)[:400]}") from error
    return network.eval()


def load_training_fingerprint(checkpoint: Checkpoint) -> TrainingSetFingerprint:
    """Return the training set of `checkpoint`, with the perceptual hashes in its directory or, in format 3, in it."""
    digests = checkpoint["trained_on"].numpy().view(np.uint64).copy()
    if DIRECTORY in checkpoint and (stored := TrainingSetFingerprint.load(digests, checkpoint[DIRECTORY])):
        return stored
    signatures = checkpoint.get("signatures", torch.empty(0, SIGNATURE_BYTES, dtype=torch.uint8)).numpy().copy()
    return TrainingSetFingerprint(digests, signatures, [ImageRecord()] * len(signatures))
