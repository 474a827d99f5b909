import ast
import difflib
import graphlib
import re
import shutil
import sys
import zipfile

import pytest
import timm
import torch
import yaml

from sppcls.cli import COMMANDS
from sppcls.config.composition import CONF, MISSPELLING_SIMILARITY, list_group_files, list_keys
from sppcls.config.help_text import read_comments
from sppcls.config.keywords import compose_from_keywords
from sppcls.data import demo
from sppcls.version import __version__
from tests.helpers import (
    CHECKOUT,
    SMALL,
    TINY_RESNET,
    TINY_ZF,
    TRAIN_PY,
    WITH_DROPOUT,
    load_metrics,
    run_command,
    run_expecting_error,
    run_process,
)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("spp.level=[1]", "no key spp.level. Did you mean spp.levels?"),
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("+epochs=3", "no key epochs"),
        ("+recipe.rate=3", "no key recipe.rate"),
        ("+trainer.gpus=1", "no key trainer.gpus"),
        ("spp=huge", "spp=huge is not one of: auto"),
        ("model=vgg", "vgg is not a timm model. Close names: vgg1"),
        ("model=pretraind", "Did you mean model=pretrained?"),
        ("data.task=segmentation", "data.task=segmentation: expected one of single_label"),
        ("spp.levels=[0,2]", "spp.levels=[0, 2]"),
        ("spp.levels=[]", "spp.levels=[]"),
        ("spp.levels=[1,2", "spp.levels=[1,2"),
        ("spp.levels=1,2", "To use it as a list"),
        ("spp.pool=mean", "spp.pool=mean"),
        ("spp.bins=caffe spp.levels=[6] sampler.sizes=[224]", "level 6 on a 13×13 map"),
        ("sampler.sizes=[20]", "cannot take 20×20"),
        ("sampler.sizes=[99999]", "sampler.sizes=[99999]"),
        ("views=[middle]", "views=['middle']"),
        ("augment.area=[1,0.5]", "augment: area must be"),
        ("recipe.lr=fast", "recipe.lr=fast"),
        ("data.group=(", "not a regular expression"),
        ("data.root=nowhere", "nowhere does not exist"),
        ("trainer.precision=8", "trainer.precision=8"),
        ("trainer.accelerator=abacus", "trainer.accelerator"),
        ("trainer.limit_train_batches=-1", "limit_train_batches"),
        ("model.name=resnet18", "need model=timm"),
        ("model=timm model.name=resnet_18", "Close names: resnet18"),
        ("model=timm model.name=mixer_s32_224 model.pretrained=false", "any size"),
        ("model=timm model.name=swin_tiny_patch4_window7_224 model.pretrained=false", "variable sizes"),
        ("model=timm model.name=test_vit", "model.pretrained=false"),
        ("resume=true", "needs output_dir"),
        ("trainer.devices=2 --multirun", "cannot be combined"),
    ],
)
def test_an_invalid_config_is_rejected_before_any_decoding(photos, tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    output = run_command("train", *TINY_ZF, f"data.root={photos}", "cache_dir=cache", *override.split(), status=2)
    assert message in output and ("--multirun" in override or "Error executing" not in output)
    assert not list(tmp_path.glob("cache/stores")) and not list(tmp_path.glob("outputs/*"))


def test_nothing_is_written_into_the_data_root(photos, monkeypatch):
    monkeypatch.chdir(photos)
    assert "inside data.root" in run_expecting_error("train", *TINY_ZF, "data.root=.")
    assert sorted(path.name for path in photos.iterdir()) == ["train", "val"]


def test_missing_arguments_and_unknown_commands():
    assert "checkpoint=… is required" in run_expecting_error("eval")
    assert "no command 'fit'" in run_command("fit", status=2)


def read_help(*arguments):
    """Return the descriptions by key that `--help` prints."""
    return dict(re.findall(r"^  ([\w.]+)=\S* *(.*)", run_command(*arguments, "--help"), re.M))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_key(command):
    assert COMMANDS[command] in run_command(command, "--help")
    descriptions = read_help(command)
    assert descriptions.keys() == list_keys(command) and ("output_dir" in descriptions or command == "cache")
    assert [key for key, description in descriptions.items() if not description] == []


@pytest.mark.parametrize("option", ["model=pretrained", "recipe=paper", "logger=tensorboard", "logger=other"])
def test_help_describes_the_keys_of_other_options(option):
    assert [key for key, description in read_help("train", option).items() if not description] == []


def test_a_key_is_described_once_per_config_group():
    for directory in (path for path in CONF.rglob("*") if path.is_dir()):
        keys = [key for path in directory.glob("*.yaml") for key in read_comments(path)]
        assert len(keys) == len(set(keys)), directory
    assert read_help("train")["recipe.optimizer"] != read_help("train-detector")["recipe.optimizer"]


def test_the_version_is_in_the_changelog():
    assert run_command("--version") == f"sppcls {__version__}\n"
    assert __version__ in (CHECKOUT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["train", "train-detector"])
@pytest.mark.parametrize("name", ["resnet18", "resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k", "local-dir:/a b/c"])
def test_model_accepts_a_timm_name_on_the_command_line_and_in_python(command, name):
    expected = compose_from_keywords(command, {"model": "timm", "model.name": name})
    assert compose_from_keywords(command, {"model": name}) == expected
    assert yaml.safe_load(run_command(command, f"model={name}", "--cfg", "job")) == expected


def test_no_timm_name_is_taken_for_a_misspelled_preset():
    names = timm.list_models() + timm.list_pretrained()
    for path in list_group_files("train", "model"):
        assert not difflib.get_close_matches(path.stem, names, cutoff=MISSPELLING_SIMILARITY)


def test_a_sweep_mixes_presets_and_timm_names(photos, tmp_path):
    arguments = [*SMALL, "model.pretrained=false", "model.hidden=[]", "logger=csv", "trainer.max_steps=1"]
    output = run_command(
        "train", *arguments, "model=zf,test_resnet.r160_in1k", f"data.root={photos}", f"output_dir={tmp_path}", "-m"
    )
    specs = [torch.load(tmp_path / job / "last.ckpt")["spec"] for job in "01"]
    assert [(spec["family"], spec["name"]) for spec in specs] == [("paper", "zf"), ("timm", "test_resnet.r160_in1k")]
    assert re.search(r"^1 +test_resnet\.r160_in1k +\d", output, re.M)


def test_a_command_lists_only_its_keys_and_ignores_common_ones(trained, photos, tmp_path):
    assert not {"trainer.max_epochs", "logger.kind", "seed", "cache_dir"} & read_help("predict").keys()
    assert not {"data.val_fraction", "data.batch_size", "trainer.max_epochs"} & read_help("eval").keys()
    arguments = [
        "predict",
        f"checkpoint={trained}/best.ckpt",
        f"input={photos}/val/red/0.png",
        f"output_dir={tmp_path}",
    ]
    assert "does not use logger, trainer.max_epochs" in run_command(*arguments, "logger=csv", "trainer.max_epochs=2")
    assert "no key trainer.epochs" in run_expecting_error(*arguments, "trainer.epochs=2")


LAYERS = "commands tasks jobs config reporting training inference features models data ops runtime".split()  # noqa: SIM905


def list_runtime_imports(node):
    """Yield (module, name) for each import under the AST `node`, except those under `if TYPE_CHECKING`."""
    if isinstance(node, ast.ImportFrom):
        yield from ((node.module, alias.name) for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_type_checking else ast.iter_child_nodes(node):
        yield from list_runtime_imports(child)


@pytest.fixture(scope="module")
def import_graph():
    """The modules that each module of a layer imports. Any layer may import the registry, `sppcls.tasks`."""
    paths = {
        ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (CHECKOUT / "sppcls").glob("*/**/*.py")
    }
    graph = {}
    for importer, path in paths.items():
        imports = list_runtime_imports(ast.parse(path.read_bytes()))
        modules = {f"{module}.{name}" if f"{module}.{name}" in paths else module for module, name in imports}
        graph[importer] = modules & paths.keys() - {"sppcls.tasks"}
    return graph


def test_no_module_imports_a_higher_layer(import_graph):
    layer_indices = {module: LAYERS.index(module.split(".")[1]) for module in import_graph}
    edges = [(importer, module) for importer, modules in import_graph.items() for module in modules]
    violations = sorted(f"{a} imports {b}" for a, b in edges if layer_indices[b] < layer_indices[a])
    assert not violations, "\n".join(violations)


def test_imports_are_acyclic(import_graph):
    graphlib.TopologicalSorter(import_graph).prepare()


def test_help_and_the_library_import_no_heavy_packages():
    script = """
import sys
from sppcls.cli import main
main(["--help"])
assert not {"torch", "hydra"} & sys.modules.keys()
from sppcls import *
assert not {"pytorch_lightning", "hydra", "wandb", "timm", "torch._dynamo"} & sys.modules.keys()
"""
    assert "usage: sppcls" in run_process([sys.executable, "-c", script], cwd=CHECKOUT)
    script = """
import sys
from sppcls.cli import main
main(["train", "model=resnet18", "--help"])
assert "torch" not in sys.modules
"""
    assert "model.name=resnet18 " in run_process([sys.executable, "-c", script], cwd=CHECKOUT)


def test_the_demo_says_that_it_is_synthetic(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SCENES_PER_CLASS", {"train": 3, "val": 1})
    monkeypatch.chdir(tmp_path)
    output = run_command("train", *TINY_RESNET, "cache_dir=cache")
    assert "synthetic" in output and "data.root=" in output
    (output_dir,) = (tmp_path / "outputs").iterdir()
    assert load_metrics(output_dir)["classes"] == list(demo.SHAPES)


def test_imagenette_is_downloaded_once_through_torchvision(photos, tmp_path, monkeypatch):
    calls = []

    def download(root, size, download):
        calls.append(size)
        shutil.copytree(photos, root / "imagenette2-320")

    monkeypatch.setattr("torchvision.datasets.Imagenette", download)
    for _ in range(2):
        assert "48 in train" in run_command("prepare", "data=imagenette", f"cache_dir={tmp_path}")
    assert calls == ["320px"]


def test_prepare_builds_the_image_cache_that_train_uses_and_cache_clears_it(photos, tmp_path, monkeypatch):
    arguments = [*TINY_RESNET, f"data.root={photos}", f"cache_dir={tmp_path}/cache"]
    run_command("prepare", *arguments, f"output_dir={tmp_path}/prepared")
    assert load_metrics(tmp_path / "prepared")["images"] == {"train": 48, "val": 21}
    monkeypatch.delattr("sppcls.data.image_cache_builder.decode")
    run_command("train", *arguments)
    assert str(photos) in run_command("cache", f"cache_dir={tmp_path}/cache")
    run_command("cache", f"cache_dir={tmp_path}/cache", "clear=true")
    assert not list(tmp_path.glob("cache/stores/*/*"))


def test_the_readme_command_runs_with_default_settings(photos, tmp_path):
    arguments = ["model=zf", "spp.levels=[1,2,4]", f"data.root={photos}", "trainer.max_epochs=1", "trainer.max_steps=1"]
    output = run_process([*TRAIN_PY, *arguments], cwd=tmp_path)
    assert "W&B is offline" in output and "Warning" not in output and "leaked" not in output
    (output_dir,) = (tmp_path / "outputs").iterdir()
    assert {"last.ckpt", "best.ckpt", "config.yaml", "metrics.json", "report.html"} <= {
        p.name for p in output_dir.iterdir()
    }
    shutil.rmtree(output_dir)  # a gigabyte


def test_the_wheel_trains_outside_the_checkout(photos, tmp_path):
    run_process([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    # `python -m` searches its working directory first, so this is the wheel's code and the wheel's configs.
    command = [sys.executable, "-m", "sppcls", "train", *TINY_ZF, f"data.root={photos}", f"output_dir={tmp_path}/run"]
    run_process([*command, "trainer.max_steps=1"], cwd=tmp_path / "site")
    assert (tmp_path / "site/sppcls/conf/train.yaml").exists() and (tmp_path / "run/report.html").exists()
    assert "recipe.regressor=ridge" in run_process(
        [*command[:3], "train-detector", "recipe=paper", "--help"], cwd=tmp_path / "site"
    )


def test_the_ablation_trains_three_variants_for_each_seed(photos, tmp_path):
    output = run_command(
        "ablate", *WITH_DROPOUT, "trainer.max_epochs=2", "seeds=[3,4]", f"data.root={photos}", f"output_dir={tmp_path}"
    )
    results = load_metrics(tmp_path)["top1"]
    for variant, levels, sizes in (
        ("no-pyramid", (6,), [64, 64]),
        ("pyramid", (1, 2), [64, 64]),
        ("multi-size", (1, 2), [48, 64]),
    ):
        runs = [load_metrics(tmp_path / variant / seed) for seed in "34"]
        assert results[variant]["full"]["mean"] == pytest.approx(sum(run["views"]["full"]["top1"] for run in runs) / 2)
        assert [epoch["size"] for epoch in runs[0]["epochs"]] == sizes
        assert runs[0]["epochs"][0]["loss"] != runs[1]["epochs"][0]["loss"]
        assert torch.load(tmp_path / variant / "3/best.ckpt")["spec"]["levels"] == levels
        assert variant in output and f"| {variant} |" in (tmp_path / "ablation.md").read_text(encoding="utf-8")
