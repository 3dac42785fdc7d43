import json
import re
import subprocess
import sys

import pytest
from support.checkpoints import TINY_LLAMA, write_adapter

import rowmill
from rowmill.cli.main import main
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.models import hub
from rowmill.planning import capacity, fit
from rowmill.planning.fit import check_fits
from rowmill.planning.remedies import refuse_unless_fits
from rowmill.planning.subject import find_network
from rowmill.sizes import parse_size

GB = 10**9
LARGE, MEDIUM = "meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.1-8B"


@pytest.fixture(autouse=True)
def free(monkeypatch):
    """Sets the free memory of every device. The Hub is never to be asked."""

    def set_free(count):
        monkeypatch.setattr(fit, "available_bytes", lambda: count)
        monkeypatch.setattr(capacity, "free_bytes", lambda device: count)

    monkeypatch.setitem(sys.modules, "rowmill.models.download", None)
    monkeypatch.setattr(hub, "_snapshot", lambda name: None)
    set_free(24 * GB)
    return set_free


def refusal(settings, devices=("cpu",), context=None):
    with pytest.raises(RefusedError) as caught:
        check_fits(settings, devices, context=context)
    return str(caught.value)


def test_a_gated_model_that_cannot_fit_is_refused_with_figures_and_what_would():
    message = refusal(EngineSettings(LARGE))
    assert re.search(r"in int8 needs 7\d\.\d GB .* this machine has 24\.0 GB free", message)
    assert "such as Llama-3.1-8B in int8" in message
    assert "on one A100 (80.0 GB)" in message


@pytest.mark.parametrize("command", ["run", "ask", "serve", "sweep"])
def test_every_command_refuses_before_it_asks_the_hub(command, tmp_path, capsys):
    (text := tmp_path / "a.txt").write_text("The mill stands by the river.")
    words = {"run": ["--sample"], "ask": [str(text), "-q", "Where?"], "serve": ["--port", "0"]}
    assert main([command, *words.get(command, []), "--model", LARGE, "--devices", "cpu"]) == 2
    assert "this machine has 24.0 GB free" in capsys.readouterr().err


def test_the_python_class_refuses_too():
    with pytest.raises(rowmill.RowmillError, match="GB free"):
        rowmill.LLM(LARGE, devices=["cpu"])


def test_the_precision_that_is_suggested_fits():
    assert "Use --precision int8" in refusal(EngineSettings(MEDIUM, precision="float32"))
    check_fits(EngineSettings(MEDIUM, precision="int8"), ["cpu"])


def test_the_length_that_is_suggested_fits_and_no_greater_one(free):
    free(12 * GB)
    message = refusal(EngineSettings(MEDIUM), context=100_000)
    most = int(re.search(r"within ([\d,]+) tokens", message)[1].replace(",", ""))
    check_fits(EngineSettings(MEDIUM), ["cpu"], context=most)
    assert "of cache" in refusal(EngineSettings(MEDIUM), context=most + 1)


def test_the_cache_size_that_is_suggested_fits():
    message = refusal(EngineSettings(MEDIUM, cache_memory=GB), context=24_000)
    assert "the cache is limited to 1.0 GB" in message
    enough = parse_size(re.search(r"--cache-memory (\w+)", message)[1])
    check_fits(EngineSettings(MEDIUM, cache_memory=enough), ["cpu"], context=24_000)


def test_a_refusal_gives_the_default_cache_limit_as_half_of_what_the_weights_leave(free):
    free(40 * GB)  # the weights take 32.1 GB, and a token's keys and values 262 kB
    message = refusal(EngineSettings(MEDIUM, precision="float32"), context=20_000)
    assert "for 20,000 tokens, and the cache is limited to 3.9 GB" in message


def test_cpu_workers_share_packed_weights_but_not_pytorchs():
    check_fits(EngineSettings(MEDIUM), ["cpu"] * 3)
    message = refusal(EngineSettings(MEDIUM, precision="bfloat16"), ["cpu"] * 3)
    assert "for 3 workers" in message and "Use --devices cpu," in message


def test_the_memory_of_several_gpus_is_never_added_up(free):
    free(80 * GB)
    with pytest.raises(RefusedError, match=r"141 GB of weights.*cuda:0 has 80\.0 GB free"):
        settings = EngineSettings(LARGE, precision="bfloat16")
        refuse_unless_fits(settings, [f"cuda:{index}" for index in range(8)], 0)


def test_a_cache_limit_beyond_memory_is_refused_for_a_server_and_reported_for_a_job(caplog):
    assert "or less" in refusal(EngineSettings(MEDIUM, cache_memory=20 * GB, use="server"))
    check_fits(EngineSettings(MEDIUM, cache_memory=20 * GB), ["cpu"])
    assert "will make it swap" in caplog.text


def test_unmerged_adapters_count(tiny_model, tmp_path, free):
    (site,) = capacity.local_sites(
        find_network(str(tiny_model)), EngineSettings(str(tiny_model)), ["cpu"]
    )
    free(site.least(16).peak_bytes + 100_000)
    check_fits(EngineSettings(str(tiny_model)), ["cpu"])
    adapters = {"wide": str(write_adapter(tmp_path, tiny_model, rank=512))}
    assert "of weights" in refusal(EngineSettings(str(tiny_model), adapters=adapters))


def test_a_model_for_the_transformers_backend_is_checked_by_its_widths(tmp_path):
    wide = {"model_type": "olmoe", "hidden_size": 4096, "intermediate_size": 14_336}
    config = TINY_LLAMA | wide | {"num_hidden_layers": 32, "num_local_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert re.search(r"18\d GB of weights", refusal(EngineSettings(str(tmp_path))))


def test_four_bit_weights_are_checked_at_the_size_that_they_grow_to(tmp_path):
    wide = {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880}
    experts = {"num_hidden_layers": 24, "num_local_experts": 32}
    config = TINY_LLAMA | wide | experts | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(bytes(16))
    settings = EngineSettings(str(tmp_path), backend="reference")
    assert re.search(r"7\d\.\d GB of weights", refusal(settings))


def test_a_model_that_plainly_fits_is_checked_without_numpy(tiny_model):
    script = (
        "import sys; from rowmill.planning import fit; fit.available_bytes = lambda: 10**10;"
        "fit.check_fits(fit.EngineSettings(sys.argv[1]), ['cpu']);"
        "sys.exit(bool({'numpy', 'tokenizers', 'huggingface_hub'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script, tiny_model], check=True, timeout=120)
