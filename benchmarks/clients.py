"""Real clients against `rowmill serve`: each one's basic uses, with its own defaults.

They are installed in an environment of their own, which sees this one's packages but adds none to
it. The server and the clients then run in a network namespace that has only loopback, with their
telemetry and downloads off. It needs Linux, and a JDK for the Java example.
"""

import argparse
import fcntl
import os
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path

from client_uses import USES
from live_server import HOST, live_server

from rowmill.models.hub import locate

HERE = Path(__file__).resolve().parent
PACKAGES = [
    "openai==3.76.1",
    "langchain-openai==1.8.11",
    "llama-index-llms-openai-like==0.8.1",
    "litellm==1.114.2",
    "instructor==1.18.0",
    "pydantic-ai-slim[openai]==2.82.0",
    "dspy==3.5.1",
    "lm-eval[api]==0.4.13",
]
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
JAVA_TOKENS = 2
PATIENCE = 1800  # seconds for all of one client's uses


def install(folder: Path) -> None:
    stamp = folder / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == PACKAGES:
        return
    venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (own / "outer.pth").write_text("".join(lines))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    stamp.write_text("\n".join(PACKAGES))


def run_isolated(args: argparse.Namespace) -> int:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The clients run only where loopback is the only interface.")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    flags = ["--threads", args.threads] if args.threads else []
    failed = []
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        caches = {"DSPY_CACHEDIR": scratch, "HF_DATASETS_CACHE": scratch}
        server = stack.enter_context(
            live_server(args.model, *flags, "--max-new-tokens", JAVA_TOKENS)
        )
        for client in args.clients:
            model, port = args.model, server.port
            if client == "embeddings":
                model = args.embedding_model
                port = stack.enter_context(live_server(model, *flags)).port
            command = [args.environment / "bin" / "python", HERE / "client_uses.py", client]
            command += [f"http://{HOST}:{port}/v1", model]
            if client == "java":
                command = ["java", HERE.parent / "examples" / "java" / "Client.java", HOST]
                command += [str(number) for number in (port, server.tcp_port, JAVA_TOKENS)]
            if subprocess.run(
                command, cwd=scratch, env=os.environ | caches, timeout=PATIENCE
            ).returncode:
                failed.append(client)
    print(f"Failed: {', '.join(failed)}." if failed else f"All {len(args.clients)} passed.")
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, every = parser.add_argument, [*USES, "java"]
    add("--environment", type=Path, required=True, help="a folder for the clients, kept for reuse")
    add("--clients", nargs="+", choices=every, default=every)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--threads", type=int)
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.environment = args.environment.resolve()
    if args.isolated:
        return run_isolated(args)
    install(args.environment)
    locate(args.model)
    if "embeddings" in args.clients:
        locate(args.embedding_model)
    again = [*UNSHARE, sys.executable, __file__, *sys.argv[1:], "--isolated"]
    return subprocess.run(again, env=os.environ | QUIET).returncode


if __name__ == "__main__":
    sys.exit(main())
