"""The resume checks still apply to the unfinished runs of earlier releases."""

import shutil

import pytest
import torch

from sppcls.config.migrations import ADDED_KEYS, RENAMED_INVARIANTS, migrate_invariants
from tests.helpers import run_command, run_expecting_error
from tests.releases.inputs import RUNS
from tests.releases.test_releases import RELEASES, UNFINISHED

# Checks that formats 1 and 2 lack. Their runs resume with the pixel range in their spec.
UNRECORDED_INVARIANTS = {"data.bands", "data.bit_depth"}


def load_checkpoint(name):
    return torch.load(RELEASES / name / "last.ckpt")


def list_checks():
    """Return (run, stored key) for each renamed invariant of formats 1 to 3 that a migrated run keeps."""
    checks = [(name, key) for name in UNFINISHED for key in RENAMED_INVARIANTS]
    checks = [(name, key) for name, key in checks if key in load_checkpoint(name)["identity"]]
    checks.remove(("0.5.0/classifier", "the validation data"))  # it was screened, which excludes fewer images now
    return [(name, key) for name, key in checks if name != "0.5.0/pretrained"]


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return {name: [*RUNS[name][1], f"data.root={RUNS[name][0](root / name)}"] for name in UNFINISHED}


@pytest.mark.parametrize(("name", "stored_key"), list_checks())
def test_each_renamed_check_fires_for_a_migrated_run(commands, tmp_path, name, stored_key):
    checkpoint = load_checkpoint(name)
    checkpoint["identity"][stored_key] = "different"
    torch.save(checkpoint, tmp_path / "last.ckpt")
    message = run_expecting_error(*commands[name], f"output_dir={tmp_path}")
    assert f"{RENAMED_INVARIANTS[stored_key]} was different and is now" in message


@pytest.mark.parametrize("name", ["0.3.0/classifier", "0.3.0/detector"])
def test_every_invariant_that_the_first_release_lacks_has_a_migration(commands, tmp_path, name):
    run_command(*commands[name], f"output_dir={shutil.copytree(RELEASES / name, tmp_path / 'run')}")
    stored, current = load_checkpoint(name), torch.load(tmp_path / "run/last.ckpt")["identity"]
    migrated, added = migrate_invariants(stored["identity"], stored["format_version"]), ADDED_KEYS[commands[name][0]]
    assert current.keys() - migrated.keys() == added.keys() | UNRECORDED_INVARIANTS
    assert {key: current[key] for key in added} == added and not any(" " in key for key in current)


def test_only_runs_before_format_4_keep_their_training_images_and_screening():
    screened = {"data.screen": True, "the validation data": "digest"}
    assert migrate_invariants(screened, 4) == {"data.screen": True, "validation_data": "digest"}
    assert migrate_invariants(screened, 3) == {"data.screen": True, "pinned_training": True}
    unscreened = migrate_invariants({"data.bit_depth": 12, "the validation data": "digest"}, 1)
    assert unscreened == {"data.screen": False, "pinned_training": True, "validation_data": "digest"}
