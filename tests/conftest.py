import gc
import importlib
import logging
import multiprocessing.forkserver
import os

import pytest
import torch
from hypothesis import settings

from tests.helpers import TINY_ZF, make_classes, run_command

gc.set_threshold(50_000, 10, 1_000)  # the default thresholds cost seconds in imports and ONNX exports
multiprocessing.set_forkserver_preload(["tests.training.fork_server"])  # DataLoader workers use the same server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):  # they share the cores, as do their subprocesses
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    """Import what the tests share. The controller of xdist collects nothing, so it saves these imports."""
    importlib.import_module("tests.models.tiny_backbones")  # registers them with timm
    # pytest attaches its handlers to loggers that do not propagate, and a handler enables torch's slow trace log.
    logging.getLogger("torch.__trace").propagate = True
    gc.freeze()  # sweeps and the API force a collection, which would visit the million imported objects


def pytest_sessionfinish():
    if not multiprocessing.active_children():  # wait for the fork server, so that `time` counts its processes
        multiprocessing.forkserver._forkserver._stop()
    gc.unfreeze()  # Triton would otherwise report its objects as leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test reads the user's W&B login or cache, writes to the checkout, or reaches a service."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_"))]:
            patch.delenv(name)
        for name in ("SPPCLS_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.chdir(home)
        yield


@pytest.fixture(autouse=True)
def default_algorithms():
    """Reset the process-wide flag that trainer.deterministic sets."""
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    make_classes(root / "train", {"blue": 16, "green": 16, "red": 16})
    make_classes(root / "val", {"blue": 7, "green": 7, "red": 7})
    return root


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory, private_environment):
    """The output directory of a finished run on `photos`."""
    output_dir = tmp_path_factory.mktemp("run")
    run_command("train", *TINY_ZF, f"data.root={photos}", f"output_dir={output_dir}", "trainer.max_epochs=5")
    return output_dir
