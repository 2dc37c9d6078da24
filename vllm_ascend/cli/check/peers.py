"""A probe's helper processes, each on a device. This imports nothing that starts a thread."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from vllm_ascend.cli.check.isolation import (
    Stopped,
    describe,
    end_with_parent,
    enter_private_network,
)
from vllm_ascend.cli.check.start import run_on_device


class NoPrivateNetwork(Exception):
    """The kernel or the container does not allow one."""


@dataclass(frozen=True)
class Peer:
    process: BaseProcess
    pipe: Connection

    def receive(self) -> Any:
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise Stopped(f"A helper died with status {self.process.exitcode}.") from None
        if isinstance(message, Exception):
            raise message
        return message


def _serve(pipe: Connection, index: int, function: str, private_network: bool) -> None:
    try:
        if private_network:
            enter_private_network()
    except OSError:
        pipe.recv()
        pipe.send(NoPrivateNetwork())
        return
    end_with_parent()
    try:
        # The arguments come only now, since unpickling an array would start NumPy's threads.
        run_on_device(index, function, pipe, *pipe.recv())
    except Exception as error:
        pipe.send(error if isinstance(error, Stopped) else Stopped(describe(error)))


@contextmanager
def on_device(
    index: int, function: str, *args: Any, private_network: bool = False
) -> Iterator[Peer]:
    """Runs "module:name" with its end of the pipe and `args`, until this block ends."""
    context = multiprocessing.get_context("spawn")
    pipe, its_end = context.Pipe()
    process = context.Process(target=_serve, args=(its_end, index, function, private_network))
    process.start()
    its_end.close()
    try:
        pipe.send(args)
        yield Peer(process, pipe)
    finally:
        process.kill()
        process.join()
