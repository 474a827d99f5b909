"""Running commands in new processes, forked from a server that has imported the libraries once."""

import multiprocessing
import os
import runpy
import socket
import sys
import time

import tests.models.tiny_backbones  # noqa: F401  (registers them with timm in each new process)

TIMEOUT_SECONDS = 300


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_child(arguments, environment, directory, log_path, setup):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    with log_path.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if setup:
        setup()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def start_python(directory, *arguments, environment=(), setup=None):
    """Start `python *arguments` in `directory`, after `setup` in its process. It appends to output.log there."""
    context = multiprocessing.get_context("forkserver")
    environment = dict(os.environ) | {name: str(value) for name, value in dict(environment).items()}
    inputs = (list(map(str, arguments)), environment, directory, directory / "output.log", setup)
    process = context.Process(target=_run_child, args=inputs)
    process.start()
    return process


def run_python(directory, *arguments, **options):
    """Run `start_python`, check that it succeeds, and return its output."""
    (directory / "output.log").write_text("")
    return _wait_for_exit([start_python(directory, *arguments, **options)], directory, 0)


def start_command(directory, *arguments, **options):
    """Start the sppcls command `arguments` with `start_python`."""
    return start_python(directory, "-m", "sppcls", *arguments, **options)


def start_ranks(directory, *arguments, setup=None):
    """Start a command on two ranks, with the environment that torchrun gives them."""
    shared = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 1, "GROUP_RANK": 0}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]
    return [start_command(directory, *arguments, environment=variables, setup=setup) for variables in environments]


def run_ranks(directory, *arguments, setup=None, status=0):
    """Run `start_ranks`, check that both ranks exit with `status`, and return their output."""
    (directory / "output.log").write_text("")
    return _wait_for_exit(start_ranks(directory, *arguments, setup=setup), directory, status)


def _wait_for_exit(processes, directory, status):
    for process in processes:
        process.join(TIMEOUT_SECONDS)
        process.kill()
    output = (directory / "output.log").read_text(encoding="utf-8")
    assert [process.exitcode for process in processes] == [status] * len(processes), output
    return output


def wait_until(condition, is_running):
    while not condition():
        assert is_running()
        time.sleep(0.002)
