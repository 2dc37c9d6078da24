"""Two hosts on one machine: network namespaces of the test's own, joined by one cable."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from dataclasses import dataclass

import psutil
import pytest

from tools.server import BIN, launch

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="named network namespaces need root")
# The manual's, from the range that is kept for examples.
ADDRESSES = ("192.0.2.11", "192.0.2.12")
INTERFACE = "eth0"
IN_FP32 = {"VLLM_ASCEND_SIM_TEST_FP32": "1"}  # For a server's `env`.
EVERY_ADDRESS = "0.0.0.0"


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "Cannot enter a network namespace")


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    names_file: str

    @contextlib.contextmanager
    def entered(self):
        """Within this, the sockets and processes that this thread makes are the host's."""
        with (
            open("/proc/thread-self/ns/net") as before,
            open(f"/run/netns/{self.namespace}") as own,
        ):
            _join(own)
            try:
                yield
            finally:
                _join(before)

    def listeners(self):
        """Maps each TCP port to the address on which it is open, or to EVERY_ADDRESS."""
        with self.entered():
            sockets = psutil.net_connections("tcp")
        return {
            each.laddr.port: EVERY_ADDRESS if each.laddr.ip == "::" else each.laddr.ip
            for each in sockets
            if each.status == psutil.CONN_LISTEN
        }

    def launch(self, *command, port=8000, env=None):
        """As tools.server.launch. The server's URL answers within either host's `entered`."""
        settings = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "VLLM_HOST_IP": self.address,
            "GLOO_SOCKET_IFNAME": INTERFACE,
        } | (env or {})
        assignments = [f"{name}={value}" for name, value in settings.items()]
        # `ip netns exec` gives the command mounts of its own.
        with_names = ("sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.names_file)
        inside = ("ip", "netns", "exec", self.namespace, *with_names, "env", *assignments)
        return launch(*inside, *command, url=f"http://{self.address}:{port}")


@contextlib.contextmanager
def two_hosts(names=((), ())):
    """`names` holds what else each host is called."""
    with contextlib.ExitStack() as stack:
        names_file = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print("127.0.0.1 localhost", file=names_file)
        hosts = []
        for index, address in enumerate(ADDRESSES):
            host = Host(f"vllm-ascend-{os.getpid()}-{index}", address, names_file.name)
            print(address, host.namespace, *names[index], file=names_file, flush=True)
            _ip("netns", "add", host.namespace)
            stack.callback(_ip, "netns", "delete", host.namespace)
            hosts.append(host)
        peer = ("peer", INTERFACE, "netns", hosts[1].namespace)
        _ip("-n", hosts[0].namespace, "link", "add", INTERFACE, "type", "veth", *peer)
        for host in hosts:
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            for link in ("lo", INTERFACE):
                _ip("-n", host.namespace, "link", "set", link, "up")
        yield hosts
