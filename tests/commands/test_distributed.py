import os
import signal
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import timm
import torch

from sppcls.data import tensor_cache
from sppcls.tasks.classification import training
from sppcls.tasks.classification.module import ClassificationModule
from sppcls.training.cuda_graphs import CudaGraphCache
from tests.commands.test_resume import assert_same_run
from tests.detection.synthetic import TINY_DETECTOR, write_voc
from tests.helpers import (
    CHECKOUT,
    WITH_DROPOUT,
    assert_same_weights,
    load_metrics,
    make_classes,
    run_command,
)
from tests.training.processes import find_free_port, run_python, run_ranks, start_command, start_python, wait_until

TRAIN_SCRIPT = CHECKOUT / "train.py"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(scope="module", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("PYTHONPATH", str(CHECKOUT))
        yield


@pytest.fixture(autouse=True)
def master_port(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(find_free_port()))


def get_torchrun_arguments():
    """Return the interpreter's arguments for train.py under torchrun, which forks its workers to save their imports."""
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *address,
        "--start-method=fork",
        "--run-path",
        TRAIN_SCRIPT,
    ]


def simulate_graphs_on_rank_zero():
    """Make this process use the CUDA graph step on the CPU. The capture fails on rank 1."""

    def capture(self, function):
        function()
        if os.environ["LOCAL_RANK"] == "1":
            raise RuntimeError("not on this rank")
        return SimpleNamespace(replay=function)

    training.get_cuda_graph_disable_reason, CudaGraphCache._capture = lambda *_: None, capture
    torch.cuda.Stream = torch.cuda.graph_pool_handle = torch.cuda.default_generators = MagicMock()


def signal_rank_zero_in_validation():
    start_validation = ClassificationModule.on_validation_start

    def raise_signal(self):
        start_validation(self)
        if (self.global_rank, self.current_epoch) == (0, 1):
            signal.raise_signal(signal.SIGTERM)

    ClassificationModule.on_validation_start = raise_signal


@pytest.fixture(scope="module")
def arguments(photos, tmp_path_factory):
    keys = ["trainer.max_epochs=3", "trainer.deterministic=true", "resume=true", f"data.root={photos}"]
    keys.append("model.name=test_resnet")  # Lightning starts rank 1 in a new interpreter, which has only timm's models
    return [*WITH_DROPOUT, *keys, f"cache_dir={tmp_path_factory.mktemp('cache')}"]


@pytest.fixture(scope="module")
def ddp_run(arguments, loopback, tmp_path_factory):
    """The output directory of an uninterrupted run on two ranks, with their output.log."""
    output_dir = tmp_path_factory.mktemp("ddp")
    run_ranks(output_dir, "train", *arguments, f"output_dir={output_dir}")
    return output_dir


@pytest.fixture(scope="module")
def uneven_root(tmp_path_factory):
    """Three chunks of ten-crop scoring, so that two ranks get unequal shares."""
    return make_classes(
        tmp_path_factory.mktemp("odd"), {"blue": 44, "green": 44, "red": 43}, shapes=[(40, 40), (40, 50)]
    )


@pytest.mark.parametrize("launcher", ["lightning", "torchrun"])
def test_two_processes_give_the_single_process_metrics(ddp_run, uneven_root, tmp_path, launcher):
    arguments = [
        "eval",
        f"checkpoint={ddp_run}/last.ckpt",
        f"data.root={uneven_root}",
        "logger=csv",
        "trainer.accelerator=cpu",
    ]
    arguments.append("views=[center,full,ten_crop]")
    run_command(*arguments, f"output_dir={tmp_path}/one")
    if launcher == "torchrun":
        run_ranks(tmp_path, *arguments)
    else:
        run_python(tmp_path, "-m", "sppcls", *arguments, "trainer.devices=2")
    (output_dir,) = (tmp_path / "outputs").iterdir()
    assert load_metrics(output_dir) == load_metrics(tmp_path / "one")
    assert load_metrics(output_dir)["views"]["full"]["images"] == 131


def test_two_ranks_train_and_validate_on_each_image_once(ddp_run, photos, tmp_path):
    assert (ddp_run / "output.log").read_text(encoding="utf-8").count("majority-class baseline") == 1
    metrics = load_metrics(ddp_run)
    assert [(epoch["size"], epoch["images"]) for epoch in metrics["epochs"]] == [(64, 48), (48, 48), (64, 48)]
    run_command(
        "eval", f"checkpoint={ddp_run}/last.ckpt", f"data.root={photos}", "logger=csv", f"output_dir={tmp_path}"
    )
    assert load_metrics(tmp_path)["views"] == metrics["views"]


def test_a_run_under_lightnings_launcher_saves_on_sigterm_and_resumes_under_torchrun(arguments, ddp_run, tmp_path):
    output_dir = tmp_path / "resumed (1)"
    arguments = [*arguments, "trainer.devices=2", f"output_dir={output_dir}"]
    process = start_python(tmp_path, TRAIN_SCRIPT, *arguments, "save_every=0")
    wait_until((output_dir / "last.ckpt").exists, process.is_alive)
    process.terminate()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM
    assert "Resuming" in run_python(tmp_path, *get_torchrun_arguments(), *arguments)
    assert_same_weights(output_dir / "last.ckpt", ddp_run / "last.ckpt")
    assert load_metrics(output_dir)["epochs"][0]["loss"] == load_metrics(ddp_run)["epochs"][0]["loss"]


def test_a_signal_to_one_rank_during_validation_resumes_exactly(arguments, ddp_run, tmp_path):
    command = ["train", *arguments, f"output_dir={tmp_path}"]
    run_ranks(tmp_path, *command, setup=signal_rank_zero_in_validation, status=128 + signal.SIGTERM)
    assert "Resuming at epoch 2, validation" in run_ranks(tmp_path, *command)
    assert_same_run(tmp_path, ddp_run)


def test_the_graph_step_matches_ddp_even_if_one_rank_cannot_capture(arguments, ddp_run, tmp_path):
    output = run_ranks(tmp_path, "train", *arguments, f"output_dir={tmp_path}", setup=simulate_graphs_on_rank_zero)
    assert "and CUDA graphs." in output
    assert_same_weights(tmp_path / "last.ckpt", ddp_run / "last.ckpt")


def test_slurm_tasks_on_two_nodes_train_together_and_exit_when_one_is_killed(photos, tmp_path):
    def start_task(rank):
        slurm = {"JOB_ID": 5, "NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "NTASKS_PER_NODE": 1}
        slurm |= {"PROCID": rank, "NODEID": rank, "LOCALID": 0}
        keys = [f"data.root={photos}", "trainer.max_epochs=1000", "save_every=0", "resume=true"]
        environment = {f"SLURM_{name}": value for name, value in slurm.items()}
        return start_command(tmp_path, "train", *WITH_DROPOUT, *keys, f"cache_dir=cache{rank}", environment=environment)

    leader, follower = start_task(0), start_task(1)
    try:
        wait_until((tmp_path / "outputs/slurm-5/best.ckpt").exists, leader.is_alive)
        leader.kill()
        follower.join(timeout=60)
        assert follower.exitcode not in (None, 0)
    finally:
        leader.kill()
        follower.kill()


def test_two_processes_share_the_feature_cache_and_end_with_one_finalized_model(photos, tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "weights")
    model = ["model=pretrained", "model.name=test_vit", f"model.weights={tmp_path}/weights", "sampler.sizes=[48]"]
    keys = [f"data.root={photos}", f"cache_dir={tmp_path}/cache", "logger=csv", "trainer.accelerator=cpu"]
    run_ranks(tmp_path, "train", *model, *keys, "trainer.max_epochs=2", f"output_dir={tmp_path}/run")
    (index_path,) = tmp_path.glob("cache/stores/*-maps/index.bin")
    assert index_path.stat().st_size == (48 + 21) * tensor_cache.RECORD.itemsize
    run_command("eval", f"checkpoint={tmp_path}/run/last.ckpt", *keys, f"output_dir={tmp_path}/eval_metrics")
    training_metrics, eval_metrics = (
        load_metrics(tmp_path / name)["views"]["full"] for name in ("run", "eval_metrics")
    )
    assert (
        (training_metrics["top1"], training_metrics["images"])
        == (eval_metrics["top1"], eval_metrics["images"])
        == (1, 21)
    )


@pytest.mark.parametrize("method", [[], ["recipe.scoring=svm", "recipe.regressor=ridge"]], ids=["learned", "search"])
def test_a_detector_trains_on_two_processes_and_scores_each_image_once(tmp_path, method):
    root = write_voc(tmp_path / "voc", range(1, 15), train=range(1, 10), val=range(10, 15))
    keys = [*TINY_DETECTOR, *method, f"data.root={root}", "trainer.max_epochs=2", "trainer.devices=2"]
    run_ranks(tmp_path, "train-detector", *keys, f"output_dir={tmp_path}/two")
    run_command(
        "eval", f"checkpoint={tmp_path}/two/last.ckpt", f"data.root={root}", "logger=csv", f"output_dir={tmp_path}/one"
    )
    two, one = load_metrics(tmp_path / "two"), load_metrics(tmp_path / "one")
    assert [epoch["images"] for epoch in two["epochs"]] == [10, 10] and two["images"] == 5
    assert (two["ap"], two["proposals"]) == (pytest.approx(one["ap"], abs=0.02), one["proposals"])
