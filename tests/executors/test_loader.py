import pytest

from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.executors.loader import load_engine


def test_w8a16_runs_by_name(tiny_model):
    engine = load_engine(EngineSettings(str(tiny_model), precision="w8a16", threads=1))
    assert engine.description.endswith(", w8a16)")


@pytest.mark.parametrize(
    "elsewhere",
    [{"device": "cuda:0"}, *({"backend": name} for name in ("torch", "transformers", "reference"))],
)
def test_w8a16_is_refused_off_the_cpu_backend(tiny_model, elsewhere):
    with pytest.raises(RefusedError, match=r"Only the cpu backend has w8a16.*--backend cpu"):
        load_engine(EngineSettings(str(tiny_model), precision="w8a16", **elsewhere))
