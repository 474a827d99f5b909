"""`sppcls export`."""

import logging
from importlib.util import find_spec
from typing import Literal

import yaml

from sppcls.config.schema import DataConfig, DataJobConfig, Fraction, NonEmptyList, Size, UserPath, validate_config
from sppcls.errors import UserError
from sppcls.inference.predictor import InferenceOptions
from sppcls.jobs import builders
from sppcls.jobs.job_context import start_job
from sppcls.models import checkpoint as checkpoints
from sppcls.runtime.atomic import open_atomic

log = logging.getLogger(__name__)


class Config(DataJobConfig):
    checkpoint: UserPath
    precision: Literal["float32", "int8"]
    max_drop: Fraction
    scales: NonEmptyList[Size] | None


def run(config: Config) -> None:
    """Write `config.checkpoint` as model.onnx, if the exported model passes its checks."""
    if missing := [name for name in ("onnxruntime", "onnxscript") if not find_spec(name)]:
        raise UserError(f"{missing[0]} is missing. Run: pip install onnx onnxruntime onnxscript")
    from sppcls.inference.export.int8_check import quantize_and_check

    with start_job(config, ["model.onnx"]) as job:
        checkpoint = checkpoints.read(config.checkpoint)
        network = checkpoints.restore(checkpoint).requires_grad_(False)
        task, spec, data = network.task, network.spec, None
        predictor = task.build_predictor([network], InferenceOptions("32-true", scales=config.scales))
        exporter = task.resolve_part("exporter")(network, predictor)
        if config.precision == "int8":
            trained_on = checkpoints.load_training_fingerprint(checkpoint)
            arguments = predictor.short_side, spec.classes, spec.pixel_range, trained_on
            data = builders.load_dataset(_resolve_calibration_data(config), task.training_purpose, *arguments)
        model = exporter.export()
        log.info(exporter.check(model))
        model = quantize_and_check(exporter, model, data, config.max_drop) if data else model
        with open_atomic(job.output_dir / "model.onnx") as file:
            file.write(model)
        log.info(f"Wrote {job.output_dir / 'model.onnx'} ({len(model) / 1e6:,.1f} MB).")


def _resolve_calibration_data(config: Config) -> Config:
    """Return `config` with the given data, or else with that of the checkpoint's run."""
    if not config.data.is_demo:
        return config
    if not (saved := config.checkpoint.with_name("config.yaml")).is_file():
        raise UserError("precision=int8 needs the training images, to calibrate on. Give them as data.root=DIRECTORY.")
    return config.replace(data=validate_config(DataConfig, yaml.safe_load(saved.read_bytes())["data"]))
