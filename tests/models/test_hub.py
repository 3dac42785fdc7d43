"""Against a stand-in for the Hub on loopback."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from support.checkpoints import write_adapter
from support.embedders import write_dense, write_encoder, write_modules
from support.hub import COMMIT, LATER, contents, stand_in_hub

from rowmill.errors import RefusedError
from rowmill.models.hub import locate, locate_adapter, on_disk, pin, plain_name
from rowmill.text.tokenizer import Tokenizer


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    yield from stand_in_hub(tiny_model, tmp_path, monkeypatch)


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, tiny_model):
    assert on_disk("mill/tiny") is None
    folder = locate("mill/tiny")
    assert contents(folder) == contents(tiny_model)
    hub.asked.clear()
    assert locate("mill/tiny") == on_disk("mill/tiny") == folder
    assert hub.asked == []


def test_weights_are_downloaded_only_when_they_are_asked_for(hub):
    assert not (locate("mill/tiny", weights=False) / "model.safetensors").exists()
    assert (locate("mill/tiny") / "model.safetensors").exists()


def test_the_shards_of_the_index_are_downloaded_and_no_others(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index}
    hub.repositories["mill/sharded"] = files | {f"{n}.safetensors": bytes([n]) for n in (1, 2, 3)}
    assert sorted(path.stem for path in locate("mill/sharded").glob("*.safetensors")) == ["1", "2"]


def test_a_repository_that_lacks_a_shard_is_refused(hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    files = {"config.json": b"{}", "model.safetensors.index.json": index, "1.safetensors": b"1"}
    hub.repositories["mill/short"] = files
    with pytest.raises(RefusedError, match=r"2\.safetensors"):
        locate("mill/short")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("mill/typo", None, "no such model. Check the spelling"),
        (
            "mill/gated",
            ["config.json", "model.safetensors"],
            "is gated. Accept its terms.*HF_TOKEN",
        ),
        ("mill/old", ["config.json", "pytorch_model.bin"], "only as a pickle"),
        ("mill/gguf", ["model.Q8_0.gguf"], "GGUF"),
        ("mill/lora", ["adapter_config.json"], "Give it to --adapter"),
    ],
)
def test_a_model_that_cannot_be_had_gets_a_message_that_says_what_to_do(hub, name, files, message):
    if files:
        hub.repositories[name] = dict.fromkeys(files, b"{}")
    with pytest.raises(RefusedError, match=message):
        locate(name)
    assert not any(path.endswith((".bin", ".gguf")) for path in hub.asked)


def test_offline_a_model_that_is_not_cached_is_refused(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match=r"HF_HUB_OFFLINE is set.*Go online once"):
        locate("mill/tiny")
    assert hub.asked == []


def test_a_hub_that_is_down_is_not_mistaken_for_a_missing_model(hub):
    hub.status = 503
    with pytest.raises(RefusedError, match=r"busy or down \(HTTP 503\). Try again later"):
        locate("mill/tiny")
    assert len(hub.asked) == 4


def test_a_cache_that_another_program_filled_serves_while_the_hub_is_down(hub):
    folder = locate("mill/tiny")
    for note in (folder.parents[1] / ".no_exist" / COMMIT).iterdir():
        note.unlink()
    hub.status = 503
    hub.asked.clear()
    assert locate("mill/tiny") == locate("mill/tiny") == folder
    assert len(hub.asked) == 1


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub, tiny_model, tmp_path):
    files = hub.repositories["mill/lora"] = contents(write_adapter(tmp_path / "a", tiny_model))
    assert contents(locate_adapter("mill/lora")) == files
    hub.status = 503
    assert contents(locate_adapter("mill/lora")) == files


def test_pickles_in_a_folder_are_refused(tmp_path):
    for name in ("config.json", "pytorch_model.bin", "adapter_config.json", "adapter_model.bin"):
        (tmp_path / name).write_text("{}")
    for find in (locate, locate_adapter):
        with pytest.raises(RefusedError, match="only as a pickle"):
            find(tmp_path)


@pytest.mark.parametrize("given", ["", "./models/tiny", r"C:\models\tiny", "a/b/c", "x" * 5000])
def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, given):
    with pytest.raises(RefusedError, match="There is no folder"):
        locate(given)
    assert hub.asked == []


def download_elsewhere(hub, cache, names=None):
    """Fills the cache file by file, as another program does, with no record of absent files."""
    for name in names or hub.repositories["mill/tiny"]:
        hf_hub_download("mill/tiny", name, cache_dir=cache)
    hub.asked.clear()
    return cache / "models--mill--tiny"


@pytest.mark.parametrize("names", [None, ["config.json"]], ids=["whole", "config alone"])
@pytest.mark.parametrize("weights", [False, True])
def test_the_cached_commit_is_used_after_main_has_moved(hub, tmp_path, names, weights):
    storage = download_elsewhere(hub, tmp_path / "hub", names)
    hub.refs["main"] = LATER
    assert locate("mill/tiny", weights=weights).name == COMMIT
    assert hub.asked and all(COMMIT in path for path in hub.asked)
    assert (storage / "refs" / "main").read_text() == COMMIT
    assert [path.name for path in (storage / "snapshots").iterdir()] == [COMMIT]


def test_a_model_from_hf_download_needs_no_request(hub, tmp_path):
    folder = snapshot_download("mill/tiny", cache_dir=tmp_path / "hub")
    hub.refs["main"] = LATER
    hub.asked.clear()
    assert str(locate(pin("mill/tiny"))) == folder
    assert hub.asked == []


def test_a_cached_model_is_pinned_and_found_without_the_client(hub):
    locate("mill/tiny")
    program = """
import sys
sys.modules["huggingface_hub"] = None
from rowmill.models.hub import locate, pin
print(locate(pin("mill/tiny")).name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == COMMIT


def test_main_may_move_during_a_download(hub, tiny_model):
    hub.moves = {"main": LATER}
    locate("mill/tiny", weights=False)
    assert contents(locate("mill/tiny")) == contents(tiny_model)


def test_a_pinned_name_means_one_commit_on_a_machine_that_has_another(hub, tmp_path, monkeypatch):
    hub.repositories["mill/lora"] = {
        "adapter_config.json": b"{}",
        "adapter_model.safetensors": b"1",
    }
    model, adapter = pin("mill/tiny"), pin("mill/lora")
    assert (plain_name(model), plain_name(adapter)) == ("mill/tiny", "mill/lora")
    hub.refs["main"] = LATER
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "node"))
    assert locate("mill/tiny").name == locate_adapter("mill/lora").name == LATER
    assert on_disk(model) is None
    assert locate(model).name == on_disk(model).name == locate_adapter(adapter).name == COMMIT
    assert locate("mill/tiny").name == LATER


@pytest.mark.parametrize("revision", ["refs/pr/1", LATER, LATER[:7]])
def test_a_revision_is_fetched_once_and_leaves_main_alone(hub, tmp_path, revision):
    locate("mill/tiny")
    assert contents(locate(pin("mill/tiny", revision)))["model.safetensors"] == b"later"
    hub.asked.clear()
    assert locate(pin("mill/tiny", revision)) == locate(f"mill/tiny@{revision}")
    assert pin("mill/tiny") == f"mill/tiny@{COMMIT}"
    assert hub.asked == []
    assert scan_cache_dir(tmp_path / "hub").warnings == []


def test_pinning_leaves_no_ref_without_a_snapshot(hub, tmp_path):
    hub.repositories["mill/gguf"] = {"model.gguf": b""}
    assert pin("mill/gguf") == f"mill/gguf@{COMMIT}"
    pin("mill/tiny")
    cache = scan_cache_dir(tmp_path / "hub")
    assert (cache.warnings, [list(repo.refs) for repo in cache.repos]) == ([], [["main"]])


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("mill/tiny", "v9", "has no revision v9"),
        ("mill/tiny", "../../x", "cannot be a revision"),
        ("mill/tiny", "", "cannot be a revision"),
        ("mill/tiny@v1", "v2", "Give one"),
        ("mill/typo", None, "no such model"),
        (".", "main", "is a path"),
    ],
)
def test_a_revision_that_cannot_be_had_is_refused(hub, model, revision, message):
    with pytest.raises(RefusedError, match=message):
        pin(model, revision)


def test_a_folder_keeps_its_name(hub, tmp_path, monkeypatch):
    (tmp_path / "run@2").mkdir()
    monkeypatch.chdir(tmp_path)
    for folder in ("run@2", "/only/on/the/nodes@2"):
        assert pin(folder) == plain_name(folder) == folder
    assert hub.asked == []


def test_a_machine_that_cannot_learn_the_commit_says_so(hub, monkeypatch, caplog):
    assert pin("mill/private", remote=True) == "mill/private"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pin("mill/tiny", "v2") == "mill/tiny@v2"
    assert pin("mill/tiny", LATER) == f"mill/tiny@{LATER}"
    assert caplog.text.count("each machine that loads it will use its own") == 2


def test_a_mirror_that_serves_another_commit_is_refused(hub):
    hub.forced_commit = LATER
    with pytest.raises(RefusedError, match="did not answer with that commit"):
        locate(f"mill/tiny@{COMMIT}")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, tiny_model, status):
    hub.failures = dict.fromkeys(
        [("GET", "revision"), ("HEAD", "resolve"), ("GET", "resolve")], status
    )
    assert contents(locate("mill/tiny")) == contents(tiny_model)
    assert (hub.failures, hub.waits[0]) == ({}, 7 if status == 429 else 1)


def test_a_tokenizer_of_the_older_kind_is_fetched(hub):
    vocabulary = {"a": 0, "b": 1, "ab": 2}
    hub.repositories["mill/old"] = {
        "config.json": b"{}",
        "vocab.json": json.dumps(vocabulary).encode(),
        "merges.txt": b"#version: 0.2\na b\n",
        "added_tokens.json": b'{"<pad>": 4, "<new>": 3}',
        "tokenizer_config.json": b'{"pad_token": "<pad>"}',
    }
    tokenizer = Tokenizer(locate("mill/old", weights=False))
    assert tokenizer.backend.encode("ab<new>").ids == [2, 3]
    assert tokenizer.backend.token_to_id("<pad>") == 4
    hub.asked.clear()
    locate("mill/old", weights=False)
    assert hub.asked == []


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("chat_template.jinja", "no chat template"),
        ("tokenizer_config.json", "no tokenizer_config.json"),
        ("tokenizer.json", "no tokenizer for"),
    ],
)
def test_a_cache_that_lacks_a_needed_file_is_refused_offline_and_completed_online(
    hub, tmp_path, monkeypatch, absent, message
):
    files = hub.repositories["mill/tiny"]
    files |= {"tokenizer_config.json": b"{}", "chat_template.jinja": b"{{ messages }}"}
    download_elsewhere(hub, tmp_path / "hub", files.keys() - {absent})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match=f"{message}.*Go online once"):
        locate("mill/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert (locate("mill/tiny") / absent).is_file()


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, r"an encoder-decoder model \(t5\)"),
        ({"model_type": "distilbert"}, r"an encoder \(distilbert\)"),
        ({"model_type": "novel", "architectures": ["NovelForMaskedLM"]}, "an encoder"),
        ({"model_type": "opt", "architectures": ["OPTForSequenceClassification"]}, "a classifier"),
    ],
)
def test_a_model_that_writes_no_text_is_refused_by_its_kind_from_the_config(hub, config, kind):
    hub.repositories["mill/tiny"]["config.json"] = json.dumps(config).encode()
    with pytest.raises(RefusedError, match=f"^mill/tiny is {kind}"):
        locate("mill/tiny")
    folder = on_disk("mill/tiny")
    assert list(contents(folder)) == ["config.json"]
    for model in (pin("mill/tiny"), folder):
        with pytest.raises(RefusedError, match=kind):
            locate(model, weights=False)


@pytest.mark.parametrize("cached", [[], ["config.json", "tokenizer*"], ["*.json"]])
def test_an_embedding_model_comes_with_the_files_of_its_modules(hub, tmp_path, cached):
    folder = write_modules(write_encoder(tmp_path / "model"), after=["Dense", "Normalize"])
    write_dense(folder / "2_Dense", 64, 8)
    paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
    hub.repositories["mill/embedder"] = {name: path.read_bytes() for name, path in paths.items()}
    if cached:  # by another program
        snapshot_download("mill/embedder", allow_patterns=cached, cache_dir=tmp_path / "hub")
    found = locate("mill/embedder", weights=False)
    assert [name for name in paths if not (found / name).is_file()] == ["model.safetensors"]
    hub.asked.clear()
    assert locate("mill/embedder", weights=False) == found and not hub.asked
