import openai
import pytest
from support.checkpoints import write_adapter
from support.serving import running_server


@pytest.fixture(scope="session")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {n: write_adapter(folder / n, tiny_model, seed) for seed, n in enumerate(("a", "b"))}


@pytest.fixture(scope="session")
def server(tiny_model, adapters):
    """Shared by many tests: leave it as you found it. Over TCP it writes 12 tokens, greedily."""
    flags = [f"--adapter={name}={path}" for name, path in adapters.items()]
    flags += ["--tcp-port", 0, "--tcp-idle-ms", 400, "--min-new-tokens", 12, "--max-new-tokens", 12]
    with running_server(tiny_model, *flags) as running:
        yield running
        assert running.metric("rowmill_requests_total", status="500") is None, running.log
    assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened
