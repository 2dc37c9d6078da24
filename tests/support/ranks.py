"""Runs a function in several processes that have already imported vLLM."""

import tempfile
from pathlib import Path

import cloudpickle
from torch.multiprocessing import start_processes

import tests.support.engine  # noqa: F401  It chooses what the processes preload.


def _call(rank, payload, folder):
    result = cloudpickle.loads(payload)(rank, f"file://{folder}/store")
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(result))


def on_ranks(size, function):
    """Returns function(rank, init_method) from each. A rank that fails ends the others."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (cloudpickle.dumps(function), folder)
        start_processes(_call, arguments, nprocs=size, start_method="forkserver")
        return [cloudpickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def on_two_ranks(function):
    return on_ranks(2, function)
