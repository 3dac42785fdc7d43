"""Files, split files, a stand-in for the Hub on loopback, and Ollama's store."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from support.gguf_files import pull
from support.hub import COMMIT, LATER, stand_in_hub
from support.jobs import read_rows, reviews, write_rows

import rowmill
from rowmill.cli.main import main
from rowmill.cluster.options import model_from
from rowmill.errors import RefusedError
from rowmill.executors.ray import _from_anywhere
from rowmill.jobs.sink import Sink
from rowmill.models import download
from rowmill.models.architectures import build_network
from rowmill.models.checkpoint import Checkpoint
from rowmill.models.config import read_config
from rowmill.models.files import weight_files
from rowmill.models.gguf.index import read_index
from rowmill.models.hub import locate, on_disk, pin, plain_name
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer


def matrices(model):
    network = build_network(read_config(folder := locate(model)))
    source = Checkpoint(folder, network)
    return [source.rows(w, 0, 64).tolist() for w in network.weights if hasattr(w, "parts")]


@pytest.fixture
def parts(changed, tmp_path):
    changed(name="tiny-Q8_0.gguf", split_max_tensors=8)
    return sorted(tmp_path.glob("tiny-Q8_0-0000?-of-00003.gguf"))


@pytest.fixture
def hub(tiny_model, tiny_gguf, tmp_path, monkeypatch):
    for server in stand_in_hub(tiny_model, tmp_path, monkeypatch):
        names = ("tiny-F16", "tiny-BF16", "tiny.Q2_K", "tiny.Q2_K_L", "tiny-UD-Q2_K", "mmproj-F16")
        server.repositories["mill/gguf"] = {f"{n}.gguf": tiny_gguf.read_bytes() for n in names}
        yield server


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


def test_any_part_of_a_split_file_stands_for_all(parts, tiny_model):
    assert matrices(parts[0]) == matrices(parts[2]) == matrices(tiny_model)
    assert model_from([str(part) for part in reversed(parts)]) == str(parts[0])


def test_parts_that_are_missing_renamed_or_mixed_are_refused(parts):
    with pytest.raises(RefusedError, match="split in 3 by its header, and in 1 by its name"):
        locate(shutil.copy(parts[0], parts[0].with_name("alone.gguf")))
    shutil.copy(parts[2], parts[1])
    with pytest.raises(RefusedError, match="its parts do not belong together"):
        locate(parts[0])
    parts[1].unlink()
    with pytest.raises(RefusedError, match=r"one of 3 parts, and its folder lacks 1, .*00002-of"):
        locate(parts[0])


def test_a_header_is_translated_again_when_the_file_or_its_folder_changes(changed):
    folder = locate(path := changed())
    (folder / "tokenizer.json").unlink()
    assert locate(path) == folder and Tokenizer(folder).end_token == 2
    changed({"llama.context_length": 77, "general.name": "shorter"})
    assert read_config(locate(path))["max_position_embeddings"] == 77


def test_a_file_is_read_without_a_cache(changed, monkeypatch, caplog):
    monkeypatch.setenv("ROWMILL_CACHE_DIR", str(path := changed()))
    assert Tokenizer(locate(path)).end_token == 2
    assert "Set ROWMILL_CACHE_DIR to a writable folder" in caplog.text


def test_a_quant_is_downloaded_alone_once_and_then_needs_no_network(hub, tiny_model, tmp_path):
    assert on_disk("mill/gguf:f16") is None
    assert matrices("mill/gguf:f16") == matrices(tiny_model)
    assert [path.name for path in (tmp_path / "hub").rglob("*.gguf")] == ["tiny-F16.gguf"]
    assert scan_cache_dir(tmp_path / "hub").warnings == []
    hub.asked.clear()
    assert locate("mill/gguf:f16") == on_disk("mill/gguf:f16")
    assert pin("mill/gguf:f16") == f"mill/gguf:f16@{COMMIT}" and hub.asked == []


@pytest.mark.parametrize(
    ("quant", "file"),
    [("Q2_K", "tiny.Q2_K"), ("UD-Q2_K", "tiny-UD-Q2_K"), ("tiny-BF16.gguf", "tiny-BF16")],
)
def test_a_quant_is_a_whole_word_or_a_files_name(hub, quant, file):
    (path,) = weight_files(locate(f"mill/gguf:{quant}", weights=False))
    assert path.stem == file and not path.exists()


def test_a_cached_variant_does_not_stand_in_for_the_quant_that_was_asked_for(hub):
    locate("mill/gguf:UD-Q2_K")
    assert on_disk("mill/gguf:Q2_K") is None
    assert [path.stem for path in weight_files(locate("mill/gguf:Q2_K"))] == ["tiny.Q2_K"]


def test_a_variant_is_taken_where_the_repository_has_no_other_and_is_then_cached(hub):
    del hub.repositories["mill/gguf"]["tiny.Q2_K.gguf"]
    folder = locate("mill/gguf:Q2_K")
    assert [path.stem for path in weight_files(folder)] == ["tiny-UD-Q2_K"]
    hub.asked.clear()
    assert locate("mill/gguf:Q2_K") == folder and hub.asked == []


def test_only_the_header_of_a_bad_file_on_the_hub_is_fetched(hub, changed, monkeypatch):
    monkeypatch.setattr(download, "_PIECE_BYTES", 2**16)
    bad = changed({"tokenizer.ggml.pre": "novel"}).read_bytes() + bytes(2**23)
    hub.repositories["mill/bad"] = {"bad-Q4_0.gguf": bad}
    with pytest.raises(RefusedError, match="mill/bad:Q4_0 has an unknown pre-tokenizer"):
        locate("mill/bad:Q4_0")
    assert hub.sent < 2**21


def test_a_repository_lists_what_it_has(hub):
    offer = r"It has: BF16, F16, Q2_K, Q2_K_L, UD-Q2_K\. Name one, as in --model mill/gguf:BF16"
    for model in ("mill/gguf", "mill/gguf:Q4_K_M"):
        with pytest.raises(RefusedError, match=offer):
            locate(model)
    with pytest.raises(RefusedError, match="It has none at all"):
        locate("mill/tiny:Q4_K_M")
    hub.repositories["mill/two"] = {"big-Q8_0.gguf": b"", "small-Q8_0.gguf": b""}
    with pytest.raises(RefusedError, match=r"several files for Q8_0: big-Q8_0.gguf, small"):
        locate("mill/two:Q8_0")


def test_a_split_quant_in_a_folder_of_the_hub_is_fetched_whole(hub, parts, tiny_model):
    hub.repositories["mill/split"] = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    assert matrices("mill/split:Q8_0") == matrices(tiny_model)


def test_a_revision_picks_the_commit(hub, changed):
    hub.changes = {"tiny-F16.gguf": changed({"llama.context_length": 77}).read_bytes()}
    model = pin("mill/gguf:F16", "refs/pr/1")
    assert (model, plain_name(model)) == (f"mill/gguf:F16@{LATER}", "mill/gguf:F16")
    assert read_config(locate(model))["max_position_embeddings"] == 77
    assert read_config(locate("mill/gguf:F16"))["max_position_embeddings"] == 2048


def test_a_file_that_another_program_fetched_is_used_offline(hub, tmp_path, monkeypatch):
    path = hf_hub_download("mill/gguf", "tiny-F16.gguf", cache_dir=tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(map(str, weight_files(locate("mill/gguf:F16")))) == [path]


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("manifests/registry.ollama.ai/library/tiny/latest", "tiny"),
        ("manifests/registry.ollama.ai/library/tiny1.5/3b-q4_K_M", "Tiny1.5:3b-Q4_K_M"),
        ("manifests/registry.ollama.ai/mill/tiny/latest", "mill/tiny"),
        ("manifests/hf.co/mill/tiny-GGUF/Q8_0", "hf.co/mill/tiny-GGUF:Q8_0"),
        ("manifests-v2/ollama.com/library/tiny/v2", "registry.ollama.ai/library/tiny:v2"),
    ],
)
def test_ollamas_model_is_read_where_it_lies(store, tiny_gguf, tiny_model, place, name):
    pull(store, place, model=tiny_gguf.read_bytes(), projector=b"GGUF", license=b"Free")
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    assert matrices(f"ollama:{name}") == matrices(tiny_model)
    (blob,) = weight_files(locate(f"ollama:{name}"))
    assert blob.parent == store / "blobs" and matrices(blob) == matrices(tiny_model)
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


def test_ollamas_store_is_at_home_by_default(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    pull(tmp_path / ".ollama" / "models", model=tiny_gguf.read_bytes())
    assert read_index(locate("ollama:tiny")).label == "ollama:tiny:latest"


def test_a_list_of_manifests_leads_to_the_one_that_was_pulled(store, tiny_gguf):
    path = pull(store, model=tiny_gguf.read_bytes())
    shutil.copy(path, store / "blobs" / f"sha256-{'b' * 64}")
    children = [{"digest": f"sha256:{digit * 64}"} for digit in "ab"]
    path.write_text(json.dumps({"manifests": children}))
    assert read_config(locate("ollama:tiny"))["model_type"] == "llama"


def test_a_name_that_ollama_lacks_lists_those_it_has(store):
    with pytest.raises(RefusedError, match=r"has no models in .*OLLAMA_MODELS"):
        locate("ollama:tiny")
    for place in ("registry.ollama.ai/library/tiny/1b", "hf.co/mill/other/Q8_0"):
        pull(store, f"manifests/{place}", model=b"")
    with pytest.raises(RefusedError, match=r"no tiny:latest .* hf.co/mill/other:Q8_0, tiny:1b\."):
        locate("ollama:tiny")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"model": b"", "adapter": b"a"}, "adds a LoRA adapter"),
        ({"tensor": b""}, "is stored for MLX"),
        ({}, "runs in Ollama's cloud"),
        ({"model": b"GGUF"}, "ollama:tiny:latest is damaged.*cut off"),
    ],
)
def test_what_ollama_has_in_another_form_is_refused(store, layers, message):
    pull(store, **layers)
    with pytest.raises(RefusedError, match=message):
        locate("ollama:tiny")


def test_a_damaged_store_is_refused(store):
    path = pull(store, model=b"")
    whole = path.read_text()
    for text in ("", "[]", '{"layers": [3]}', whole.replace("sha256:", "../sha256:")):
        path.write_text(text)
        with pytest.raises(RefusedError, match=r"is damaged. Run `ollama pull tiny:latest`"):
            locate("ollama:tiny")
    path.write_text(whole)
    min((store / "blobs").iterdir(), key=lambda blob: blob.stat().st_size).unlink()
    with pytest.raises(RefusedError, match="lacks its weights"):
        locate("ollama:tiny")


def test_a_job_gives_the_originals_rows_and_resumes_only_on_its_own_file(
    store, tiny_gguf, tiny_model, changed, tmp_path, monkeypatch
):
    files = write_rows(tmp_path / "in.jsonl", reviews(3)), tmp_path / "out.jsonl"
    job = {"prompt": "{review}", "max_new_tokens": 6, "precision": "float32", "threads": 1}
    pull(store, model=tiny_gguf.read_bytes())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sink, "finish", lambda *_: 1 / 0)
        rowmill.run(*files, model="ollama:tiny", **job)
    pull(store, model=changed({"llama.context_length": 77}).read_bytes())
    with pytest.raises(RefusedError, match="the model's files"):
        rowmill.run(*files, model="ollama:tiny", **job)
    pull(store, model=tiny_gguf.read_bytes())
    assert rowmill.run(*files, model="ollama:tiny", **job).resumed_rows == 3
    rowmill.run(files[0], tmp_path / "original.jsonl", model=tiny_model, **job)
    assert read_rows(files[1]) == read_rows(tmp_path / "original.jsonl")


def test_a_plan_needs_only_the_header(hub, tmp_path, capsys):
    assert main(["plan", "--model", "mill/gguf:F16", "--hardware", "A100", "--json"]) == 0
    assert "mill/gguf:F16" in capsys.readouterr().out
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_ray_gets_a_files_whole_path(tiny_gguf, monkeypatch):
    monkeypatch.chdir(tiny_gguf.parent)
    assert _from_anywhere(tiny_gguf.name) == str(tiny_gguf)
    assert _from_anywhere("ollama:tiny") == "ollama:tiny"


def test_a_job_keeps_to_the_version_that_it_began_with(store, tiny_gguf, changed):
    pull(store, model=tiny_gguf.read_bytes())
    pinned = pin("ollama:tiny")
    assert locate(pinned) == locate("ollama:tiny") and plain_name(pinned) == "ollama:tiny"
    pull(store, model=changed({"llama.context_length": 77}).read_bytes())
    with pytest.raises(RefusedError, match=r"not the version .* that the job began with"):
        locate(pinned)


@pytest.mark.parametrize(
    ("mark", "prompt"),
    [
        ("<|im_start|>", "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"),
        ("<start_of_turn>", "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_ollamas_template_names_the_format_of_a_file_without_one(store, changed, mark, prompt):
    data = changed({"tokenizer.chat_template": None}).read_bytes()
    pull(store, model=data, template=f"{mark}{{{{ .Prompt }}}}".encode(), system=b"Be a pirate.")
    tokenizer = Tokenizer(folder := locate("ollama:tiny"))
    ids = PromptEncoder(tokenizer).encode("U", system="S").ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode().startswith(prompt)
    template, system = read_index(folder).notes
    assert "holds no chat template" in template and "give --system" in system
