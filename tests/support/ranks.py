"""Runs a function in two processes that have already imported vLLM."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import cloudpickle

import tests.support.engine  # noqa: F401  It chooses what the processes preload.


def _call(payload, *args):
    return cloudpickle.loads(payload)(*args)


def on_two_ranks(function):
    """Returns function(rank, init_method) from each."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        payload = cloudpickle.dumps(function)
        store = f"file://{folder}/store"
        return list(pool.map(_call, [payload] * 2, range(2), [store] * 2))
