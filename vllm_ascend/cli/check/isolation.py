"""Runs work in a child process, so that a crash or a hang becomes a line in the report."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import socket
import struct
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Work = Callable[..., Iterator[Any]]


class Stopped(Exception):
    """The child did not finish. The message says why."""


def describe(error: BaseException) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()[:12]
    if error.__cause__:  # torch hides there why torch_npu did not load.
        lines.append(f"Caused by {describe(error.__cause__)}")
    return "\n".join(lines)


def enter_private_network() -> None:
    """Leaves this process and its children a loopback of their own, and no other interface.

    Unless it is root, the process must not have started a thread.
    """
    new_network, new_user = 0x40000000, 0x10000000
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(new_network | (new_user if os.geteuid() else 0)):
        raise OSError(ctypes.get_errno(), "Cannot create a network namespace")
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def end_with_parent() -> None:
    """Even if that is killed, and so cannot end this process itself."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _serve(pipe: Connection, log: str, work: Work, args: tuple[Any, ...]) -> None:
    os.setsid()  # So that an engine's workers end with it.
    end_with_parent()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    try:
        for result in work(*args):
            pipe.send(result)
        pipe.send(None)
    except Exception as error:
        pipe.send(Stopped(describe(error)))


def last_words(log: str) -> str:
    """An engine's workers report their errors only there."""
    lines = Path(log).read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if "Error: " in line]
    return "".join(f"\n> {line[:300]}" for line in errors[:3] or lines[-3:])


def isolated(work: Work, *args: Any, timeout: float) -> Generator[Any, None, None]:
    """Yields what `work(*args)` yields, and waits `timeout` seconds for each."""
    context = multiprocessing.get_context("spawn")
    pipe, child_end = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile() as log:
        child = context.Process(target=_serve, args=(child_end, log.name, work, args))
        child.start()
        assert child.pid is not None
        child_end.close()
        try:
            while pipe.poll(timeout):
                if (result := pipe.recv()) is None:
                    child.join(30)
                    return
                if isinstance(result, Stopped):
                    raise Stopped(f"{result}{last_words(log.name)}")
                yield result
            raise Stopped(f"No answer in {timeout} s: it hangs, or needs a longer --timeout.")
        except EOFError:
            child.join(timeout)
            raise Stopped(
                f"The process died with status {child.exitcode}.{last_words(log.name)}"
            ) from None
        finally:
            child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.join()
