"""The token ids from GGUF files, against those of the original tokenizers.

python benchmarks/gguf_tokenizers.py --llama-cpp PEERS/llama.cpp --data DIR

Models on the Hub go through llama.cpp's converter. For the vocabularies that llama.cpp ships, the
ids are those that it recorded from the originals, and for SentencePiece also that library's own.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unicodedata import is_normalized

from gguf_converter import convert_all

from rowmill.errors import RefusedError
from rowmill.models.gguf.index import Origin
from rowmill.models.gguf.model import GgufModel
from rowmill.models.gguf.vocabulary import Vocabulary
from rowmill.models.hub import locate
from rowmill.text.tokenizer import Tokenizer

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)
SAMPLES = [
    "日本語のテキスト、中文文本。한국어 텍스트 ١٢٣٤٥ १२३ ½ Ⅷ",
    "Привет, мир! Γειά σου. שלום עולם مرحبا بالعالم नमस्ते दुनिया สวัสดีชาวโลก",
    "🙂🙂 👩‍👩‍👧‍👦 🇳🇿 ❤️‍🔥 ☃️x",
    "cafe\u0301 café ÅNGSTRÖM İstanbul ﬁn ｆｕｌｌ IT'S we'LL 1234567 3.14159",
    "tab\t\tstop\r\n\r\n  next\u00a0\u2003line\n\n\n\x00\x7f \u200b",
    *(" " * count + "a" + " " * count + "b\n" + " " * count for count in range(1, 70)),
]


def texts_in(folder: Path) -> list[str]:
    """Every text file whole, and each of its lines and cells."""
    texts = dict.fromkeys(SAMPLES)
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".txt", ".csv", ".tsv", ".json", ".jsonl", ".md", ".yaml"):
            whole = path.read_text("utf-8", "replace")
            lines = whole.splitlines()
            cells = (c for row in csv.reader(lines) for c in row) if path.suffix == ".csv" else ()
            texts |= dict.fromkeys((whole[:50_000], *lines, *cells))
    return list(texts)


def tokenizer_of(path: Path, scratch: Path) -> Tokenizer:
    vocabulary = Vocabulary(GgufModel(Origin(path.name, (path,))), 2**24)
    vocabulary.tokenizer.save(str(scratch / "tokenizer.json"))
    (scratch / "tokenizer_config.json").write_text(json.dumps(vocabulary.settings()))
    return Tokenizer(scratch)


def sentencepiece_of(path: Path) -> Callable[[str], list[int]]:
    """The library's encoder, with Llama's options and the file's pieces and scores."""
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    keys, model = GgufModel(Origin(path.name, (path,))).section("tokenizer.ggml."), ModelProto()
    for piece, score, kind in zip(
        *map(keys.items, ("tokens", "scores", "token_type")), strict=True
    ):
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = 2, True
    model.normalizer_spec.remove_extra_whitespaces = False
    return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString()).encode


def compare(name: str, encode: Callable[[str], list[int]], expected: dict[str, list[int]]) -> bool:
    wrong = [text for text, ids in expected.items() if encode(text) != ids]
    tokens, first = sum(map(len, expected.values())), f"{wrong[0]!r:.80}" if wrong else ""
    print(f"| {name} | {len(expected):,} | {tokens:,} | {len(wrong)} | {first} |", flush=True)
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its source")
    parser.add_argument("--data", type=Path, required=True, help="a folder of text files")
    parser.add_argument("--models", nargs="*", default=MODELS)
    args = parser.parse_args()
    texts, same = texts_in(args.data), []

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folders = {model: locate(model, weights=False) for model in args.models}
        paths = {model: scratch / f"{index}.gguf" for index, model in enumerate(folders)}
        commands = [[str(folders[m]), "--vocab-only", "--outfile", str(paths[m])] for m in paths]
        convert_all(args.llama_cpp, commands)
        print(
            "| Tokenizer | Texts | Tokens | Texts that differ | The first |\n|---|---|---|---|---|"
        )
        for model, path in paths.items():
            ours, original = tokenizer_of(path, scratch).backend, Tokenizer(folders[model]).backend
            expected = {text: original.encode(text).ids for text in texts}
            same.append(compare(model, lambda text, own=ours: own.encode(text).ids, expected))
        for answers in sorted((args.llama_cpp / "models").glob("ggml-vocab-*.gguf.out")):
            path = answers.with_suffix("")
            try:
                encode = tokenizer_of(path, scratch).encode
            except RefusedError as error:
                print(f"| {path.name} | | | | Refused: {str(error).partition(', so')[0]} |")
                continue
            asked = (
                answers.with_suffix(".inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
            )
            ids = ([*map(int, line.split())] for line in answers.read_text().splitlines())
            recorded = dict(zip(asked, ids, strict=False))
            if "qwen35" in path.name:  # its decomposed accents were recorded without Qwen's NFC
                recorded = {t: own for t, own in recorded.items() if is_normalized("NFC", t)}
            same.append(compare(path.name, encode, recorded))
            if "llama-spm" in path.name:
                library = sentencepiece_of(path)
                expected = {text: library(text) for text in texts}
                same.append(compare(f"{path.name}, by sentencepiece", encode, expected))
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
