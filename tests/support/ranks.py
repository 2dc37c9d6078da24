"""Runs a function in several processes that have already imported vLLM."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import cloudpickle

import tests.support.engine  # noqa: F401  It chooses what the processes preload.


def _call(payload, *args):
    return cloudpickle.loads(payload)(*args)


def on_ranks(size, function):
    """Returns function(rank, init_method) from each."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        payload = cloudpickle.dumps(function)
        store = f"file://{folder}/store"
        return list(pool.map(_call, [payload] * size, range(size), [store] * size))


def on_two_ranks(function):
    return on_ranks(2, function)
