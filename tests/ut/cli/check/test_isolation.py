import itertools
import os

import pytest

from vllm_ascend.cli.check.isolation import Stopped, isolated


def child(*statements, timeout=60):
    """Each statement's value, from another process."""
    return isolated(map, eval, statements, timeout=timeout)


def test_results_come_from_another_process():
    (pid,) = child("__import__('os').getpid()")
    assert pid != os.getpid()


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("exec('raise OSError from ImportError(1)')", "OSError\nCaused by ImportError: 1"),
        ("print('last words', flush=True) or __import__('os').abort()", "status -6.\n> last words"),
    ],
)
def test_an_error_or_a_crash_is_explained(statement, reason):
    results = child("1", statement)
    assert list(itertools.islice(results, 1)) == [1]
    with pytest.raises(Stopped, match=reason):
        next(results)


def test_a_hang_is_ended():
    with pytest.raises(Stopped, match="No answer in 1 s"):
        list(child("__import__('signal').pause()", timeout=1))
