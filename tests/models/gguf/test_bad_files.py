import io
import os
import struct
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
from support.fuzzing import fuzz
from support.oracle import open_engine

import rowmill
from rowmill.errors import RefusedError
from rowmill.models.gguf.header import read_header
from rowmill.models.gguf.index import Origin
from rowmill.models.gguf.translation import translate
from rowmill.models.hub import locate, locate_adapter

ONES = np.ones((64, 64), np.float32)
STRING, ARRAY = 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def opening(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_key(*numbers):
    return opening(keys=1) + text(b"k") + struct.pack(f"<{'I' * (len(numbers) - 1)}Q", *numbers)


def entry(*shape, kind=0, name=b"t"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!doctype html>", "a web page"),
        (b"tjgg", "the format before GGUF"),
        (b"PK\x03\x04", "not in GGUF format"),
        (opening(version=1), "version 1"),
        (opening(version=3 << 24), "big-endian"),
        (opening(tensors=2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (opening(keys=2**30), "1,073,741,824 keys"),
        (opening(keys=60_000), "names '' twice"),
        (one_key(STRING, 2**31), "its header claims 2,147,483,"),
        (one_key(ARRAY, STRING, 2**28), "claims 268,435,456 values"),
        (one_key(ARRAY, ARRAY, 1), "a value of type 9"),
        (opening(1) + entry(2**40, 2**40), r"t cannot be \[1099511627776, "),
        (opening(1) + entry(2**20, 2**20), "cut off at 16,777,216 of 4,398,"),
        (opening(1) + entry(33, 2, kind=8), r"cannot be \[2, 33\] in Q8_0"),
        (opening(1) + entry(1, 1, 1, 1, 1), "claims 5 dimensions"),
        (opening(1) + entry(32, kind=200), "ggml type 200"),
        (opening(2) + entry(8) + entry(8, name=b"u"), "u overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_header_is_refused_without_reading_on(tmp_path, start, message):
    (path := tmp_path / "bad.gguf").write_bytes(start)
    os.truncate(path, 2**24)
    tracemalloc.start()
    try:
        with pytest.raises(RefusedError, match=f"bad.gguf.*{message}"):
            locate(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kept", "message"),
    [(0, "it is empty"), (900, "cut off in its header, at 900 bytes"), (-40, "cut off at .* of ")],
)
def test_a_file_that_is_cut_short_is_refused_even_after_it_was_whole(changed, kept, message):
    locate(path := changed())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(RefusedError, match=f"tiny.gguf is damaged.*{message}"):
        locate(path)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({}, {"blk.0.attn_q.weight.lora_a": ONES}, "is a LoRA adapter"),
        ({"general.architecture": "clip"}, {}, "vision or audio projector"),
        ({"general.type": "mmproj"}, {}, "vision or audio projector"),
        ({"general.type": "imatrix"}, {}, "of the type 'imatrix', not a model"),
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'.*runs llama, "),
        ({"tokenizer.ggml.pre": "novel"}, {}, "unknown pre-tokenizer, 'novel'"),
        ({"tokenizer.ggml.pre": None}, {}, "unknown pre-tokenizer, 'default'"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "a tokenizer of the kind 'rwkv'"),
        ({"tokenizer.ggml.tokens": None}, {}, "holds no tokenizer"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "its tokenizer cannot be built"),
        ({"llama.block_count": 1000}, {}, "fewer layers than the 1000"),
        ({"llama.block_count": 1}, {}, "more layers than the 1 "),
        ({"llama.embedding_length": 2**30}, {}, "embedding_length .* from 1 to 16,777,216"),
        ({"llama.attention.causal": False}, {}, "attention.causal .* original safetensors"),
        ({}, {"blk.1.attn_v.weight": None}, "has no tensor blk.1.attn_v.weight"),
        ({}, {"blk.1.attn_v.weight": ONES}, r"has shape \[64, 64\], .* calls for \[32, 64\]"),
        ({}, {"blk.0.attn_q.scale": ONES}, "blk.0.attn_q.scale, which .* has no use for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_of_ours_is_refused_by_its_cause(changed, keys, tensors, message):
    with pytest.raises(RefusedError, match=message) as caught:
        locate(changed(keys, tensors), weights=False)
    assert "tiny.gguf" in str(caught.value) and "config.json" not in str(caught.value)


def test_a_type_that_cannot_be_dequantised_is_refused(changed):
    path = changed(
        tensors={"blk.0.attn_q.weight": np.zeros((64, 256), np.uint8)},
        types=lambda name, _: "I32" if name == "blk.0.attn_q.weight" else "F32",
    )
    with pytest.raises(RefusedError, match=r"attn_q\.weight in .* is stored as I32"):
        locate(path)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_weights_that_are_no_numbers_are_refused(changed, kind):
    path = changed(types=lambda _, values: kind if values.ndim == 2 else "F32")
    with path.open("r+b") as file:
        file.seek(read_header(file, "").tensors["blk.1.ffn_up.weight"].offset)
        file.write(np.float16("nan").tobytes())
    with pytest.raises(RefusedError, match="NaN or infinity"):
        open_engine(path, "cpu", None)


def test_a_files_template_runs_in_the_sandbox(changed):
    path = changed({"tokenizer.chat_template": "{{ messages.__class__.__mro__[1] }}"})
    with (
        pytest.raises(rowmill.RowmillError, match="unsafe"),
        rowmill.LLM(path, devices=["cpu"], threads=1) as llm,
    ):
        raise rowmill.RowmillError(llm.generate(["a"], max_new_tokens=1)[0].error)


def test_a_near_miss_gets_the_right_spelling(tiny_gguf):
    for model, message in {
        tiny_gguf.parent: "a folder of GGUF files. .* --model .*tiny-F32.gguf",
        tiny_gguf.with_name("other.gguf"): "There is no file .* Its folder has: tiny-F32.gguf",
        "llama3.2:3b": "write ollama:llama3.2:3b",
    }.items():
        with pytest.raises(RefusedError, match=message):
            locate(model)
    with pytest.raises(RefusedError, match="--adapter takes only PEFT's"):
        locate_adapter(tiny_gguf)
    with pytest.raises(RefusedError, match="transformers backend does not read"):
        rowmill.LLM(tiny_gguf, backend="transformers", devices=["cpu"])


def test_any_damage_to_a_header_is_read_or_refused(tiny_gguf):
    whole = tiny_gguf.read_bytes()
    end = min(entry.offset for entry in read_header(io.BytesIO(whole), "").tensors.values())
    # Most of a header is its tokens, and most that can go wrong is before or after them.
    places = [*range(600), *range(600, end - 1300, 20), *range(end - 1300, end)]

    def attempt(draw):
        data, at = bytearray(whole), draw.choice(places)
        patch = draw.choice([b"", b"\0", b"\xff" * 8, draw.randbytes(1), draw.randbytes(4)])
        data[at : at + max(len(patch), 1)] = patch
        try:
            translate(Origin("x", (tiny_gguf,)), lambda _: nullcontext(io.BytesIO(data)))
        except RefusedError:
            return "refused"
        return "read"

    assert fuzz(attempt, 100) == {"read", "refused"}
