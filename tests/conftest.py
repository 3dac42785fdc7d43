import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.checkpoints import write_model

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")
# A shell's background job ignores SIGINT, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if shutil.which("nvidia-smi") is None:  # Triton reads this when it is first imported, by anyone
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps packed weights out of the user's own cache, in child processes too."""
    folder = tmp_path_factory.mktemp("rowmill-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROWMILL_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer and a chat template. Don't change it."""
    return write_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smol():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def gpt2():
    return "openai-community/gpt2"


@pytest.fixture(scope="session")
def shared_data():
    """Real reviews and documents, which the repository does not ship."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ROWMILL_TEST_DATA", beside))
    if not folder.is_dir():
        pytest.skip(f"there is no data in {folder}; set ROWMILL_TEST_DATA")
    return folder


@pytest.fixture(params=["reference", "cpu", "torch"])
def backend_name(request):
    """Each backend of our own engine. All of them run on the CPU device in float32."""
    if request.param == "torch":
        pytest.importorskip("torch")
    return request.param


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smol", "gpt2"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.real_model)
