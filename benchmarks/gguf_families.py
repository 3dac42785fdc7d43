"""A tiny random model of each family through llama.cpp's converter, against its original.

python benchmarks/gguf_families.py --llama-cpp PEERS/llama.cpp [--record]

The originals run in Transformers, and the GGUF files in rowmill. It needs sentencepiece.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from gguf_converter import convert_all

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

TOLERANCE = 1e-3
SENTENCEPIECE = {
    **dict.fromkeys(("gemma2", "gemma3_text", "phi3", "mistral"), "tokenizer.model"),
    "xlm-roberta": "sentencepiece.bpe.model",
}


def write_original(folder: Path, config: dict) -> object:
    """As Transformers saves it, with the kind of tokenizer that the converter expects of it."""
    from support.checkpoints import write_tokenizer
    from support.embedders import write_encoder
    from support.families import Family, load
    from support.tokenizer_families import write_sentencepiece
    from transformers import AutoModel

    from rowmill.models.architectures import ENCODERS
    from rowmill.models.synthetic import write_random_checkpoint

    kind = config["model_type"]
    folder.mkdir()
    if kind in SENTENCEPIECE:
        train_sentencepiece(folder / SENTENCEPIECE[kind], unigram=kind in ENCODERS)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    else:
        {"bert": write_encoder, "gemma4_text": write_sentencepiece}.get(kind, write_tokenizer)(
            folder
        )
    if kind == "gemma4_text":
        pad_tokenizer(folder / "tokenizer.json", config["vocab_size"])
    with tempfile.TemporaryDirectory() as scratch:
        write_random_checkpoint(Path(scratch), config)
        encoder = {"loader": AutoModel, "add_pooling_layer": False} if kind in ENCODERS else {}
        model = load(scratch, **encoder)
        model.save_pretrained(folder)
    if kind in ("mixtral", "granitemoe", "granitemoehybrid"):
        unstack_experts(folder / "model.safetensors", kind)
    saved = json.loads((folder / "config.json").read_text())
    if kind == "granitemoehybrid":  # the converter knows only the published names of its layers
        saved["layer_types"] = config["layer_types"]
    (folder / "config.json").write_text(json.dumps(saved))
    return Family(folder, model)


def unstack_experts(path: Path, kind: str) -> None:
    """Gives them their published names, which are all that the converter knows."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(path)
    for name in [name for name in tensors if ".experts." in name or ".router." in name]:
        stack, (base, _, own) = tensors.pop(name), name.rpartition(".block_sparse_moe.")
        base += ".block_sparse_moe"
        if kind != "mixtral":
            names = {"experts.gate_up_proj": "input_linear", "experts.down_proj": "output_linear"}
            tensors[f"{base}.{names.get(own, 'router.layer')}.weight"] = stack
            continue
        for index, matrix in enumerate(stack):
            parts = ["w2"] if "down" in own else ["w1", "w3"]
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                tensors[f"{base}.experts.{index}.{part}.weight"] = rows
    save_file(tensors, path, {"format": "pt"})


def pad_tokenizer(path: Path, size: int) -> None:
    """The converter cuts Gemma's table of tokens to the tokenizer's size."""
    state = json.loads(path.read_text("utf-8"))
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"<unused{index}>": index for index in range(len(vocabulary), size)}
    path.write_text(json.dumps(state), "utf-8")


def train_sentencepiece(path: Path, *, unigram: bool) -> None:
    import sentencepiece

    kind = {"model_type": "unigram", "vocab_size": 90, "hard_vocab_limit": False}
    if not unigram:
        kind = {"model_type": "bpe", "vocab_size": 384, "byte_fallback": True}
        kind |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with path.open("wb") as file:
        lines = Path(__file__).read_text("utf-8").splitlines()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines[:60]), model_writer=file, minloglevel=2, **kind
        )


def distance(original: object, path: Path, backend: str) -> float:
    """The largest difference in a log-probability, or for an encoder in a hidden state."""
    from support.families import PROMPTS
    from support.oracle import answer, open_engine
    from support.scripted import results_of

    from rowmill.engine.pooling import unpack_states
    from rowmill.engine.request import Pooling, Request

    with open_engine(path, backend) as engine:
        if engine.shape.causal:
            results = answer(engine, PROMPTS)
            return max(original.distance(r, ids) for r, ids in zip(results, PROMPTS, strict=True))
        pooling, ids = Pooling((2,)), PROMPTS[2]
        (result,) = results_of(engine, [Request(0, ids, pooling=pooling)])
    return np.abs(unpack_states(result.states, pooling)[0, 0] - original.hidden(ids).mean(0)).max()


def recorded(path: Path) -> dict[str, object]:
    """What the tests need to write the same file from the same original."""
    import gguf
    from support.gguf_files import fingerprint

    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    own = ("general.architecture", f"{architecture}.")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    ropes = {name: tensors.pop(name).tolist() for name in list(tensors) if "rope" in name}
    return {
        "keys": {key: f.contents() for key, f in reader.fields.items() if key.startswith(own)},
        "ropes": ropes,
        "shapes": {name: values.shape for name, values in sorted(tensors.items())},
        "fingerprint": fingerprint(tensors),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its source")
    parser.add_argument("--record", action="store_true", help="renew the tests' fixture")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the files")
    args = parser.parse_args()
    from support.gguf_families import CONVERTIBLE
    from support.gguf_files import RECORD

    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        paths = {name: root / f"{name}.gguf" for name in CONVERTIBLE}
        originals = {n: write_original(root / n, config) for n, config in CONVERTIBLE.items()}
        commands = [
            [str(root / name), "--outtype", "f32", "--outfile", str(path)]
            + ["--no-mtp"] * name.startswith("qwen3_5")
            + ["--fuse-qkv", "--fuse-gate-up-exps"] * ("fused" in name)
            for name, path in paths.items()
        ]
        convert_all(args.llama_cpp, commands, pre="gpt-2")
        worst = 0.0
        print("| Family | reference | cpu | torch |\n|---|---|---|---|")
        for name, path in paths.items():
            found = [distance(originals[name], path, b) for b in ("reference", "cpu", "torch")]
            print(f"| {name} | {' | '.join(f'{one:.0e}' for one in found)} |", flush=True)
            worst = max(worst, *found)
        if args.record:
            lines = (f"{json.dumps(n)}: {json.dumps(recorded(p))}" for n, p in paths.items())
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"The largest difference: {worst:.1e} (target: under {TOLERANCE}).")
    return 0 if worst < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
