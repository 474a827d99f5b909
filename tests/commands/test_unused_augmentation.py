"""`augment.*` under a recipe that trains on cached features."""

import pytest
import yaml

import sppcls as package
from tests.commands.test_resume import interrupt
from tests.helpers import TINY_RESNET, assert_same_weights, make_classes, run_command, run_expecting_error

WARNING = "cannot be applied in training"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    root = make_classes(tmp_path_factory.mktemp("data"), {"blue": 10, "red": 10}, shapes=[(40, 40)])
    return [*TINY_RESNET, "recipe=quick", "sampler.sizes=[32]", "data.batch_size=4", f"data.root={root}"]


def repeat_run(run_directory, *overrides, status=0):
    return run_command("train", "--config-path", run_directory, "--config-name", "config", *overrides, status=status)


@pytest.mark.parametrize(
    "setting", ["flip=true", "flip_vertical=true", "brightness=0.5", "area=[0.5,1.0]", "crop=corners", "saturation=0.3"]
)
def test_an_augmentation_is_rejected_by_name(arguments, setting):
    message = run_expecting_error("train", *arguments, f"augment.{setting}")
    assert f"augment.{setting} {WARNING}" in message and "recipe=finetune" in message


def test_the_python_api_and_a_modified_recipe_reject_it_too():
    with pytest.raises(ValueError, match=rf"augment\.contrast=0\.4 {WARNING}"):
        package.train(recipe={"stored_maps": True, "blocks": 1}, augment={"contrast": 0.4})


@pytest.mark.parametrize(
    "keys", [["augment.flip=false", "augment.area=[1,1]"], ["recipe.stored_maps=false", "augment.brightness=0.5"]]
)
def test_a_disabled_or_applied_augmentation_is_accepted(arguments, tmp_path, keys):
    assert WARNING not in run_command("train", *arguments, *keys, f"output_dir={tmp_path}")


def test_a_saved_config_repeats_its_run_and_still_rejects_an_augmentation(arguments, tmp_path):
    output = run_command("train", *arguments, f"output_dir={tmp_path}/first")
    assert "No augment.* transform is applied" in output
    assert WARNING not in output + repeat_run(tmp_path / "first", f"output_dir={tmp_path}/second")
    assert_same_weights(tmp_path / "first/last.ckpt", tmp_path / "second/last.ckpt")
    assert WARNING in repeat_run(tmp_path / "first", "augment.contrast=0.5", status=2)


def test_a_run_that_began_with_an_unused_augmentation_resumes_and_repeats_with_a_warning(arguments, tmp_path):
    keys = [*arguments, "augment.brightness=0.5", "resume=true", f"output_dir={tmp_path}/first"]
    interrupt(*keys, "unused_augment=warn", call=2)
    assert WARNING in run_command("train", *keys)
    config_path = tmp_path / "first/config.yaml"
    config = yaml.safe_load(config_path.read_text())
    assert config.pop("unused_augment") == "warn"  # release 0.5.0 lacks the key, and saves the resolved augment.flip
    config["augment"]["flip"] = True
    config_path.write_text(yaml.safe_dump(config))
    assert WARNING in repeat_run(tmp_path / "first", f"output_dir={tmp_path}/second")
    assert_same_weights(tmp_path / "first/last.ckpt", tmp_path / "second/last.ckpt")
