"""A network of a process's own."""

import ctypes
import fcntl
import os
import socket
import struct


def enter_private_network() -> None:
    """Leaves only a loopback, since Mooncake and some of vLLM listen on every interface."""
    new_network, new_user = 0x40000000, 0x10000000
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(new_network | (new_user if os.geteuid() else 0)):
        raise OSError(ctypes.get_errno(), "Cannot create a network namespace")
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
