"""Two network namespaces, joined to each other and to nothing else."""

import ctypes
import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

INTERFACE = "wire"
CLONE_NEWNET = 0x40000000


class Link:
    def __init__(self):
        name = f"shardwright-{uuid.uuid4().hex[:8]}"
        self.namespaces = [f"{name}-{end}" for end in range(2)]

    def enter(self, end):
        """Moves this thread, and those that it starts, to one end. Returns the interface there."""
        # os.setns needs Python 3.12.
        with open(f"/var/run/netns/{self.namespaces[end]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")
        return INTERFACE

    def cut(self):
        """Packets vanish from now on, and neither end is told."""
        _ip("-n", self.namespaces[1], "link", "set", "dev", INTERFACE, "down")


@contextmanager
def linked_namespaces():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2's `ip`")
    link = Link()
    near, far = link.namespaces
    with ExitStack() as cleanup:
        try:
            for namespace in link.namespaces:
                _ip("netns", "add", namespace)
                cleanup.callback(_ip, "netns", "delete", namespace)
            peer = ("peer", "name", INTERFACE, "netns", far)
            _ip("-n", near, "link", "add", "name", INTERFACE, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this system allows no linked network namespaces: {error.stderr.strip()}")
        for host, namespace in enumerate(link.namespaces, start=1):
            # Addresses that are reserved for examples.
            _ip("-n", namespace, "address", "add", f"192.0.2.{host}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _ip("-n", namespace, "link", "set", "dev", interface, "up")
        yield link


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=30)
