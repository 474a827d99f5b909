import gzip
import json
import socket
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from tests.commands.test_resume import interrupt
from tests.helpers import CHECKOUT, TINY_RESNET, load_metrics, make_classes, run_command

ARGUMENTS = [*TINY_RESNET, "logger=wandb", "trainer.log_every_n_steps=2"]


def read_records(path):
    """Yield the records of a .wandb file: a LevelDB log, in blocks of 32 KiB, after a 7-byte header."""
    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (remaining := -position % 32768) in range(1, 7):
            position += remaining
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a full record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def load_offline_runs(directory):
    def parse_items(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        records = list(read_records(path))
        (start,) = [record.run for record in records if record.HasField("run")]
        runs.append(
            {
                "id": start.run_id,
                "group": start.run_group,
                "start": start,
                "config": parse_items(start.config.update),
                "history": [parse_items(record.history.item) for record in records if record.HasField("history")],
                "summary": {k: v for record in records for k, v in parse_items(record.summary.update).items()},
                "exits": [record.exit.exit_code for record in records if record.HasField("exit")],
            }
        )
    return runs


def column(run, key):
    return [row[key] for row in run["history"] if key in row]


@pytest.fixture
def fresh_session():
    """W&B reads its environment once per process."""
    wandb.teardown()
    yield
    wandb.teardown()


def test_each_job_of_a_sweep_is_a_finished_run_with_the_jobs_metrics(photos, tmp_path):
    run_command(
        "train",
        *ARGUMENTS,
        f"data.root={photos}",
        f"output_dir={tmp_path}",
        "trainer.max_epochs=2",
        "spp.levels=[1],[1,2]",
        "-m",
    )
    (first,), (second,) = (load_offline_runs(tmp_path / job) for job in "01")
    assert first["id"] != second["id"] and first["exits"] == second["exits"] == [0]
    assert [run["config"]["spp"]["levels"] for run in (first, second)] == [[1], [1, 2]]
    metrics = load_metrics(tmp_path / "1")
    assert set(column(second, "train/size")) == {48, 64}
    assert column(second, "train/loss")[-1] == metrics["epochs"][-1]["loss"]
    assert min(column(second, "train/images_per_second")) > 0
    assert 0.02 > column(second, "train/lr")[0] > column(second, "train/lr")[-1] > 0
    for view in ("center", "full"):
        assert column(second, f"val/{view}/top1") == [epoch["views"][view]["top1"] for epoch in metrics["epochs"]]
        assert second["summary"][f"best/{view}/top1"] == metrics["best"]["views"][view]["top1"]
    tables = {
        path.name.partition("_table")[0] for path in tmp_path.glob("1/wandb/offline-*/files/media/table/results/*")
    }
    assert tables == {"views", "per_class", "confusion"}


def test_the_sweep_config_names_existing_keys_and_a_logged_metric(photos, tmp_path, monkeypatch, fresh_session):
    sweep = yaml.safe_load((CHECKOUT / "docs/sweep.yaml").read_text())
    overrides = [f"{key}={space.get('values', [space.get('max')])[0]}" for key, space in sweep["parameters"].items()]
    monkeypatch.setenv("WANDB_RUN_ID", "agents1d")
    run_command(sweep["command"][1], *ARGUMENTS, f"data.root={photos}", f"output_dir={tmp_path}", *overrides)
    (run,) = load_offline_runs(tmp_path)
    assert run["id"] == "agents1d" and sweep["metric"]["name"] in run["summary"]


def test_only_what_the_docs_list_is_sent_under_wandbs_conventions(photos, tmp_path, monkeypatch, fresh_session):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    monkeypatch.setenv("WANDB_TAGS", "from_env")
    keys = [f"data.root={photos}", f"cache_dir={tmp_path}/secret/cache", "logger.tags=[from_config]", "seed=0,1", "-m"]
    run_command("train", *ARGUMENTS, *keys, f"output_dir={tmp_path}/runs")
    (first,), (second,) = (load_offline_runs(tmp_path / "runs" / job) for job in "01")
    assert first["id"] != second["id"] and first["id"].startswith("given")
    assert (list(first["start"].tags), first["start"].host) == (["from_env", "from_config"], "")
    (directory,) = tmp_path.glob("runs/0/wandb/offline-run-*")
    assert [path.name for path in (directory / "files").iterdir()] == ["media"] and list(
        directory.glob("artifacts/staging/*")
    )
    logged = next(directory.glob("*.wandb")).read_bytes()
    assert not any(text.encode() in logged for text in ("secret", sys.executable, str(CHECKOUT)))


@pytest.mark.parametrize("log_images", [False, True])
def test_images_and_file_names_are_logged_only_on_request(tmp_path, log_images):
    root = make_classes(tmp_path / "data", {"a": 12, "b": 12})  # indistinguishable, so there are errors
    (root / "a/private-empty.png").touch()
    for path in root.glob("*/?*.png"):
        path.rename(path.with_name(f"private-{path.name}"))
    run_command(
        "train",
        *ARGUMENTS,
        f"data.root={root}",
        f"output_dir={tmp_path}/run",
        f"logger.images={log_images}",
        "data.val_fraction=0.5",
    )
    files = [path for path in (tmp_path / "run/wandb").rglob("*") if path.is_file()]
    assert any(b"private-" in path.read_bytes() for path in files) == log_images


def test_an_interrupted_run_is_marked_failed_and_resumes_under_its_id(photos, tmp_path):
    arguments = [*ARGUMENTS, f"data.root={photos}", f"output_dir={tmp_path}", "resume=true"]
    interrupt(*arguments, call=3)
    time.sleep(1)  # offline run directories are named by the second
    run_command("train", *arguments)
    first, second = load_offline_runs(tmp_path)
    assert (first["id"], first["exits"], second["exits"]) == (second["id"], [1], [0])
    assert (first["start"].resume, second["start"].resume) == (False, True)
    assert column(first, "trainer/global_step") + column(second, "trainer/global_step")[:2] == [2, 4, 6]


@pytest.mark.parametrize("logged_in", [False, True])
def test_without_a_login_or_a_response_the_run_is_offline(photos, tmp_path, monkeypatch, fresh_session, logged_in):
    modes, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: modes.append(options["mode"]) or init(**options))
    monkeypatch.delenv("WANDB_MODE")
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        if logged_in:
            monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        run_command("train", *ARGUMENTS, f"data.root={photos}", f"output_dir={tmp_path}", "logger.timeout=1")
    assert modes == ["online"] * logged_in + ["offline"]
    assert load_offline_runs(tmp_path)[0]["exits"] == [0]


class FakeService(BaseHTTPRequestHandler):
    """A minimal fake of W&B's service that accepts a run and records the request bodies."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        run = {
            "id": "1",
            "name": "run",
            "displayName": "run",
            "project": {"name": "sppcls", "entity": {"name": "team"}},
        }
        response = json.dumps(
            {"data": {"viewer": {"id": "1", "entity": "team"}, "upsertBucket": {"bucket": run}}}
        ).encode()
        self.send_response(400 if b"mutation Create" in body else 200)  # it rejects file uploads
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass


def test_with_a_login_and_a_response_the_run_is_online(photos, tmp_path, monkeypatch, fresh_session):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeService) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        output = run_command("train", *ARGUMENTS, f"data.root={photos}", f"output_dir={tmp_path}", "logger.timeout=10")
        wandb.teardown()
        server.shutdown()
    assert "offline" not in output
    assert any(b"val/full/top1" in body for body in server.received)
