"""Runs a program with no network but its own loopback, and ends every process that it starts.

Ray asks cloud metadata addresses about its host whatever its settings, so it starts only in here.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def run_isolated(script, *args, timeout):
    """Skips the test where namespaces cannot be made. The script must call `enter` first."""
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        pytest.skip("Ray starts only in a network namespace, and none can be made here")
    with tempfile.TemporaryDirectory() as folder:  # short, since Ray keeps sockets in it
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            [*_UNSHARE, sys.executable, *map(str, (script, *args))],
            env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=timeout,
        )


def enter():
    """Stop unless loopback is the only interface, then bring it up."""
    import fcntl

    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This runs only in namespaces of its own, through run_isolated.")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    socket.sethostname("localhost")  # with no route, Ray takes the address of the host's name
