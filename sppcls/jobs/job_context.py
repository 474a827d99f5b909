"""The setup that all commands share: processes, device and output directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from sppcls.config.overrides import create_output_dir_name, get_slurm_output_dir
from sppcls.config.schema import DataJobConfig, DeviceConfig, JobConfig, WandbConfig
from sppcls.errors import UserError, format_truncated_list
from sppcls.jobs.processes import is_single_process, join_process_group
from sppcls.runtime import hardware, resources
from sppcls.runtime.distributed import DistributedContext


@dataclass(frozen=True)
class JobContext:
    distributed: DistributedContext
    device: torch.device
    precision: str
    output_dir: Path


def configure_sweep_job(config: Any, output_dir: Path) -> Any:
    """Return `config` for one of several jobs that this process runs sequentially, writing to `output_dir`."""
    if not is_single_process(getattr(config, "trainer", DeviceConfig())):
        raise UserError(
            "A sweep or a cross-validation cannot be combined with several devices, since each rank would "
            "repeat it. Set trainer.devices=1, or run one command for each job."
        )
    hardware.release_memory()
    if isinstance(logger := getattr(config, "logger", None), WandbConfig):
        config = config.replace(logger=logger.replace(one_of_many=True))
    return config.replace(output_dir=output_dir)


@contextmanager
def start_job(
    config: JobConfig,
    results: Sequence[str],
    devices: DeviceConfig = DeviceConfig(),  # noqa: B008  (it is frozen)
    shared: bool = False,
    resumes: bool = False,
) -> Iterator[JobContext]:
    """Start the other ranks, select the device and lock the output directory.

    Args:
        config: gives the output directory, and the hint for an out-of-memory error.
        results: names of the files that the job writes. An existing one is an error, unless `resumes`.
        devices: the accelerator, process count and precision.
        shared: whether the job supports several ranks.
        resumes: whether the job may continue a run in the output directory.
    """
    output_dir = config.output_dir or (get_slurm_output_dir() if resumes else create_output_dir_name())
    if isinstance(config, DataJobConfig) and (root := config.data.root):
        for key, path in (("output_dir", output_dir), ("cache_dir", config.cache_dir)):
            if path.resolve().is_relative_to(root.resolve()):
                raise UserError(f"{key} ({path}) lies inside data.root, which is never written to. Set it elsewhere.")
    if not shared and not is_single_process(devices):
        raise UserError("This command runs in one process. Set trainer.devices=1.")
    hardware.keep_freed_memory()
    torch.set_num_threads(min(torch.get_num_threads(), resources.get_cpu_count()))
    device = join_process_group(devices)
    hardware.check_device(device)
    distributed = DistributedContext()
    if not distributed.is_rank_zero:
        logging.getLogger("sppcls").setLevel(logging.ERROR)
    job = JobContext(
        distributed, device, hardware.resolve_precision(devices.precision, device), distributed.gather(output_dir)[0]
    )
    with hardware.disable_tf32(job.precision), ExitStack() as stack:
        if distributed.is_rank_zero:
            stack.enter_context(_lock_output_dir(job.output_dir, [] if resumes else results))
        distributed.barrier()
        try:
            yield job
        except (MemoryError, RuntimeError) as error:
            if hardware.is_out_of_memory(error):
                raise UserError(f"Out of memory. {config.out_of_memory_hint}") from error
            raise
        distributed.barrier()


@contextmanager
def _lock_output_dir(output_dir: Path, results: Sequence[str]) -> Iterator[None]:
    is_new = not output_dir.exists()
    output_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_dir / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another job is writing to {output_dir}. Choose another output_dir.") from None
    try:
        if existing := [name for name in results if (output_dir / name).exists()]:
            hint = ", or add resume=true to continue that run" if "config.yaml" in existing else ""
            raise UserError(
                f"{output_dir} already holds {format_truncated_list(existing)}. Choose another output_dir{hint}."
            )
        yield
    finally:
        lock.release()
        if is_new and all(path.name == ".lock" for path in output_dir.iterdir()):  # a rejected job leaves no files
            (output_dir / ".lock").unlink(missing_ok=True)
            output_dir.rmdir()
