"""The training step as CUDA graphs: on a simulated device, and on a real one where there is one."""

import itertools
from collections import Counter

import pytest
import torch

from sppcls.data import batches
from sppcls.runtime.distributed import DistributedContext
from sppcls.training import cuda_graph_step
from sppcls.training.batch import Batch
from sppcls.training.optimizers import MuonAdamW
from tests.commands.test_resume import interrupt
from tests.fake_cuda import DEVICE_KINDS, open_cuda_device
from tests.helpers import WITH_DROPOUT, load_metrics, make_classes, run_command

SMALL_VIT = "model=timm model.name=shallow_vit model.pretrained=false"


@pytest.fixture(scope="module", params=DEVICE_KINDS)
def device_kind(request):
    return request.param


@pytest.fixture
def gpu(device_kind):
    with open_cuda_device(device_kind) as device:
        yield device


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, device_kind):
    """Three batches of four images per epoch."""
    root = tmp_path_factory.mktemp("data")
    make_classes(root / "train", {"blue": 6, "red": 6}, shapes=[(60, 60)])
    make_classes(root / "val", {"blue": 2, "red": 2}, shapes=[(60, 60)])
    keys = ["trainer.accelerator=cuda", "trainer.max_epochs=2", "trainer.gradient_clip_val=0.5", "resume=true"]
    keys += [f"data.root={root}", "data.batch_size=4", "views=[full]", "trainer.precision=32"]
    return [*WITH_DROPOUT, *keys, *["trainer.deterministic=warn", "recipe.dropout=0"] * (device_kind == "real")]


@pytest.fixture(scope="module")
def eager_run(arguments, device_kind, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("eager")
    with open_cuda_device(device_kind):
        run_command("train", *arguments, f"output_dir={output_dir}", "trainer.cuda_graphs=false")
    return output_dir


def load_losses(output_dir):
    return [epoch["loss"] for epoch in load_metrics(output_dir)["epochs"]]


def assert_close_weights(first, second, tolerance):
    weights = [torch.load(output_dir / "last.ckpt")["state_dict"] for output_dir in (first, second)]
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "variant",
    [
        "recipe=fast recipe.mix=0.7 recipe.average=0.9",
        "recipe=finetune sampler.keep_aspect=false",
        f"{SMALL_VIT} recipe.optimizer=sgd data.store=jpeg trainer.precision=bf16",
    ],
)
def test_graph_replays_train_and_resume_exactly_like_eager_steps(arguments, tmp_path, gpu, variant):
    arguments = [*arguments, *variant.split(), "trainer.log_every_n_steps=1"]  # so both runs sum their losses alike
    arguments += ["trainer.max_epochs=3", "sampler.sizes=[32,48]"]
    run_command("train", *arguments, f"output_dir={tmp_path}/eager", "trainer.cuda_graphs=false")
    assert not gpu.graphs
    output = interrupt(*arguments, f"output_dir={tmp_path}/captured", call=4)
    output += run_command("train", *arguments, f"output_dir={tmp_path}/captured")
    assert "no CUDA graphs" not in output and sum(graph.replay_count for graph in gpu.graphs) == 9
    assert_close_weights(tmp_path / "eager", tmp_path / "captured", gpu.tolerance)
    assert load_losses(tmp_path / "captured") == pytest.approx(load_losses(tmp_path / "eager"), gpu.tolerance, 0)


@pytest.mark.parametrize("failure", ["synchronization", "first warm-up step", "capture", "capture of a later shape"])
def test_a_failed_capture_leaves_the_weights_of_an_eager_run(arguments, eager_run, tmp_path, gpu, monkeypatch, failure):
    """With BatchNorm, dropout and the state of both optimizers, after Muon has updated its parameters."""
    step, calls = MuonAdamW._apply_muon_update, itertools.count()

    def fail_after_step(self, weights, group):
        step(self, weights, group)
        if failure == "synchronization":
            weights[0].sum().item()
        elif "warm-up" in failure:
            if next(calls) == 1:
                raise RuntimeError("operation not permitted")
        elif torch.cuda.is_current_stream_capturing() and len(gpu.graphs) == ("later" in failure):
            raise RuntimeError("operation not permitted")

    monkeypatch.setattr(MuonAdamW, "_apply_muon_update", fail_after_step)
    assert "no CUDA graphs (" in run_command("train", *arguments, f"output_dir={tmp_path}")
    assert len(gpu.graphs) == ("later" in failure)
    assert_close_weights(eager_run, tmp_path, gpu.tolerance)
    assert load_losses(tmp_path) == pytest.approx(load_losses(eager_run), gpu.tolerance or None)


def test_shapes_beyond_the_limit_run_eagerly_and_no_graph_is_evicted(arguments, tmp_path, gpu, monkeypatch):
    root = make_classes(tmp_path / "data", {"blue": 12, "red": 12}, shapes=[(60, 60), (60, 90), (90, 60)])
    arguments = [*arguments, f"data.root={root}", "recipe=finetune", "sampler.sizes=[32]", "data.batch_size=8"]
    arguments.append("trainer.max_epochs=3")
    monkeypatch.setattr(cuda_graph_step, "MAX_GRAPHS", 2)
    run_command("train", *arguments, f"output_dir={tmp_path}/eager", "trainer.cuda_graphs=false")
    assert "and CUDA graphs." in run_command("train", *arguments, f"output_dir={tmp_path}/captured")
    assert [graph.replay_count for graph in gpu.graphs] == [3, 3] and not torch.backends.cudnn.benchmark
    assert_close_weights(tmp_path / "eager", tmp_path / "captured", gpu.tolerance)


def test_the_warm_up_emits_no_warning_and_is_excluded_from_the_throughput(arguments, tmp_path, gpu, recwarn):
    run_command("train", *arguments, f"output_dir={tmp_path}", "sampler.sizes=[48]", "recipe.optimizer=sgd")
    assert gpu.graphs and not [warning for warning in recwarn if "prototype" in str(warning.message)]
    first, second = load_metrics(tmp_path)["epochs"]
    assert first["images_per_second"] == pytest.approx(8 / (first["seconds"] - first["warm_up_seconds"]))
    assert second["images_per_second"] == pytest.approx(12 / second["seconds"])


@pytest.mark.parametrize(("free_memory", "location"), [(2**36, "GPU"), (1000, "host")])
def test_more_steps_add_no_synchronization(arguments, device_kind, tmp_path, monkeypatch, free_memory, location):
    sync_counts, crop_batch = {}, batches.crop_batch

    def crop_as_triton_does(*tensors):
        count_before, images = gpu.sync_count, crop_batch(*tensors)  # the portable crop reads its bounds back
        gpu.sync_count = sync_counts[step_count] = count_before
        return images

    monkeypatch.setattr(batches, "crop_batch", crop_as_triton_does)
    for step_count in (4, 6):
        keys = ["trainer.max_epochs=1", "data.batch_size=2", f"trainer.limit_train_batches={step_count}"]
        with open_cuda_device(device_kind, free_memory) as gpu:
            output = run_command("train", *arguments, *keys, f"output_dir={tmp_path}/{step_count}")
        assert f"stays in {location} memory" in output
    assert sync_counts[4] == sync_counts[6]  # up to each run's last step


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_graph_captures_any_pytree_and_reads_each_new_batch(gpu):
    def train(shape_counts):
        torch.manual_seed(0)
        layer = torch.nn.Linear(3, 1).to("cuda")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

        def compute_gradients(batch):
            (features, offsets), weights = batch.inputs, batch.targets["weights"]
            (layer(features + offsets).flatten() * weights * batch.indices).square().mean().backward()

        step = cuda_graph_step.CudaGraphTrainStep(
            layer, optimizer, compute_gradients, optimizer.step, shape_counts, DistributedContext()
        )
        for size in (2, 4, 2, 4):
            features, offsets, weights = (torch.rand(*shape).to("cuda") for shape in ((size, 3), (3,), (size,)))
            indices = torch.randperm(size).to("cuda")
            step(Batch((features, offsets), {"weights": weights, "mask": None}, indices), (size, 1, 1))
        return layer.weight.detach().cpu()

    torch.testing.assert_close(train(Counter({(2, 1, 1): 9, (4, 1, 1): 9})), train(Counter()))
    assert [graph.replay_count for graph in gpu.graphs] == [2, 2]
