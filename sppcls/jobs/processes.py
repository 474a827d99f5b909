"""A job's processes: started here for trainer.devices=N, or beforehand by torchrun or SLURM's srun."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sppcls.config.schema import DeviceConfig
from sppcls.errors import Interrupted, UserError
from sppcls.runtime import hardware
from sppcls.runtime.distributed import DistributedContext


def _detect_launcher() -> tuple[str | None, int, int]:
    """Return (name, node count, processes per node) of the external launcher, or (None, 1, 1) without one."""
    environ = os.environ
    if "TORCHELASTIC_RUN_ID" in environ:
        return "torchrun", int(environ["GROUP_WORLD_SIZE"]), int(environ["LOCAL_WORLD_SIZE"])
    # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is one process.
    if (task_count := int(environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        node_count = int(environ["SLURM_STEP_NUM_NODES"])
        return "srun", node_count, task_count // node_count
    return None, 1, 1


def get_process_arguments(trainer: DeviceConfig) -> dict[str, Any]:
    """Return Lightning's process arguments for `trainer`. Unset counts are the launcher's, or else 1."""
    _, node_count, processes_per_node = _detect_launcher()
    return {
        "accelerator": trainer.accelerator,
        "devices": processes_per_node if trainer.devices is None else trainer.devices,
        "num_nodes": trainer.num_nodes or node_count,
    }


def is_single_process(trainer: DeviceConfig) -> bool:
    """Return whether `trainer` resolves to one device on one node."""
    arguments = get_process_arguments(trainer)
    devices = arguments["devices"]
    return arguments["num_nodes"] == 1 and (devices == 1 or (isinstance(devices, list) and len(devices) == 1))


def get_cluster_environment() -> Any:
    """Return Lightning's ClusterEnvironment for the launcher that started this process."""
    from lightning_fabric.plugins import environments

    match _detect_launcher()[0]:
        case "torchrun":
            return environments.TorchElasticEnvironment()
        case "srun":
            return environments.SLURMEnvironment(auto_requeue=False)  # see requeue_on_signal
    return environments.LightningEnvironment()


def join_process_group(trainer: DeviceConfig) -> torch.device:
    """Return this process's device. If `trainer` has several, start the other ranks and join their process group."""
    launcher, node_count, processes_per_node = _detect_launcher()
    arguments = get_process_arguments(trainer)
    if (world_size := node_count * processes_per_node) > 1 and is_single_process(trainer):
        raise UserError(f"{launcher} started {world_size} processes. Leave trainer.devices and num_nodes unset.")
    if (arguments["devices"], arguments["num_nodes"]) == (1, 1) and trainer.accelerator in ("auto", "cpu"):
        # Importing Lightning would double the time of a prediction on a few images.
        return hardware.get_default_device() if trainer.accelerator == "auto" else torch.device("cpu")
    from lightning_fabric import Fabric
    from lightning_fabric.utilities.exceptions import MisconfigurationException

    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    try:
        fabric = Fabric(**arguments, plugins=[get_cluster_environment()])
        fabric.launch()
    except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"Check trainer.accelerator, trainer.devices and trainer.num_nodes: {error}") from error
    return fabric.device


@contextmanager
def requeue_on_signal(distributed: DistributedContext) -> Iterator[None]:
    """Stop on SIGUSR1, SLURM's time limit warning, and requeue the job from rank 0 of `distributed`.

    During training, the run saves a checkpoint first. Before and after, its intermediate results are already on disk.
    """

    def raise_interrupted(signal_number: int, _: object) -> None:
        raise Interrupted(signal_number)

    warning_signal = getattr(signal, "SIGUSR1", None) if threading.current_thread() is threading.main_thread() else None
    previous_handler = signal.signal(warning_signal, raise_interrupted) if warning_signal else None
    try:
        yield
    except Interrupted as interruption:
        if interruption.signal == warning_signal and distributed.is_rank_zero and (job_id := _get_slurm_job_id()):
            subprocess.run(["scontrol", "requeue", job_id], check=False)
        raise
    finally:
        if warning_signal:
            signal.signal(warning_signal, previous_handler)


def _get_slurm_job_id() -> str | None:
    """Return the ID to requeue. One task of an array has the array's SLURM_JOB_ID, which would requeue all tasks."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")
