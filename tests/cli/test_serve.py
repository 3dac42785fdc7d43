import argparse
import socket
import subprocess
import sys

import pytest
from support.serving import HOST

from rowmill.cli import serve
from rowmill.engine.settings import EngineSettings
from rowmill.options import Options


def test_tcp_stays_on_loopback_whatever_the_host():
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)

    def hosts(*flags):
        args = parser.parse_args(["--tcp-port", "0", *flags])
        options = serve._server_options(args, Options(), EngineSettings())
        return options.host, options.tcp_host

    assert hosts() == (HOST, HOST)
    assert hosts("--host", "0.0.0.0") == ("0.0.0.0", HOST)
    assert hosts("--tcp-host", "0.0.0.0") == (HOST, "0.0.0.0")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "{busy}"], "Cannot listen on port"),
        (["--port", "70000"], "--port must be"),
        (["--api-key", ""], "API key"),
        (["--tcp-host", HOST], "needs --tcp-port"),
        (["--adapter", "folder"], "NAME=PATH"),
        (["--adapter", "a={model}"], "not a PEFT adapter"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_flag_is_refused_before_serving(tiny_model, flags, words):
    with socket.create_server((HOST, 0)) as taken:
        filled = [flag.format(busy=taken.getsockname()[1], model=tiny_model) for flag in flags]
        command = [sys.executable, "-m", "rowmill", "serve", "--model", tiny_model, "--port", "0"]
        done = subprocess.run([*command, *filled], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert words in done.stderr and "Traceback" not in done.stderr
