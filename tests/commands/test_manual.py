"""The manual's commands run, and its links resolve."""

import re
import shlex
import shutil

import pytest
import timm
import torch

from tests.helpers import CHECKOUT, load_metrics, make_classes, read_code_blocks, run_command

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def test_the_walkthrough_runs(photos, tmp_path, monkeypatch, capsys):
    """A tiny backbone replaces the one that would be downloaded."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos / "train", "photos")
    shutil.copytree(photos / "val/red", "new_photos")
    torch.save(timm.create_model("shallow_vit").state_dict(), "weights")
    for command in read_code_blocks("docs/walkthrough.md", "sh"):
        _, *arguments = shlex.split(command)
        if "model=pretrained" in arguments or "audit" in arguments:
            arguments += ["model.name=shallow_vit", "model.weights=weights"]
            arguments.append("short_side=32" if "audit" in arguments else "sampler.sizes=[32]")
        if "init=run/best.ckpt" in arguments:
            make_classes(tmp_path / "photos", {"yellow": 16})
        run_command(*arguments)
    page = (CHECKOUT / "docs/walkthrough.md").read_text(encoding="utf-8")
    output_files = re.findall(r"`((?:audit|run|labels|shipped)/[\w.]+)`", page)
    assert len(output_files) >= 6 and all((tmp_path / name).exists() for name in output_files)
    assert load_metrics(tmp_path / "run2")["classes"] == ["blue", "green", "red", "yellow"]
    exec(*read_code_blocks("docs/walkthrough.md", "python"), {})
    assert len(re.findall(r"\.png red 0\.", capsys.readouterr().out)) == 7


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, heading in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
