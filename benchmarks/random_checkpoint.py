"""Write a checkpoint of random weights at a known model's shape, for timing and memory.

    python benchmarks/random_checkpoint.py FOLDER

Its text is noise. It borrows SmolLM2's tokenizer and chat template, so a prompt has the same tokens
as on that model.
"""

import argparse
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from rowmill.backends.weights import Linear
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.hub import locate
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.models.synthetic import write_random_checkpoint

SHAPE = "Qwen2.5-0.5B-Instruct"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSES = {"qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM", "gpt2": "GPT2LMHeadModel"}


def write_checkpoint(folder: Path, shape: str = SHAPE, **changes: Any) -> Path:
    """In fp16. `folder` appears whole or not at all, and one that exists is kept."""
    if (folder / "config.json").exists():
        return folder
    source = locate(TOKENIZER, weights=False)
    config = {**KNOWN_CONFIGS[shape], **changes}
    config |= {"architectures": [CLASSES[config["model_type"]]], "torch_dtype": "float16"}
    config |= {name: read_config(source)[name] for name in ("bos_token_id", "eos_token_id")}
    partial = folder.with_name(folder.name + ".partial")
    write_random_checkpoint(partial, config, dtype=np.float16)
    _write_tokenizer(source, partial, config)
    return partial.rename(folder)


def _write_tokenizer(source: Path, folder: Path, config: Mapping[str, Any]) -> None:
    """Filled to the model's vocabulary with tokens that no text encodes to, as converters need."""
    tokenizer = json.loads((source / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"~{token}~": token for token in range(len(vocabulary), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")


def write_adapter(folder: Path, model: Path, rank: int) -> Path:
    """A random LoRA adapter on every linear layer of `model` but the output head."""
    if (folder / "adapter_config.json").exists():
        return folder
    random = np.random.default_rng(0)
    linears = [w for w in build_network(read_config(model)).weights if isinstance(w, Linear)]
    parts = [(w, part) for w in linears for part in w.parts if part.name != "lm_head"]
    tensors = {}
    for weight, part in parts:
        for name, shape in (("A", (rank, weight.inputs)), ("B", (part.outputs, rank))):
            values = random.normal(0, 0.1 / math.sqrt(shape[1]), shape).astype(np.float32)
            tensors[f"base_model.model.{part.name}.lora_{name}.weight"] = values
    targets = sorted({part.name.rpartition(".")[2] for _, part in parts})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config), "utf-8")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=KNOWN_CONFIGS, default=SHAPE)
    args = parser.parse_args()
    if args.folder.is_dir() and any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty. Name a new folder.")
    print(write_checkpoint(args.folder, args.shape))


if __name__ == "__main__":
    main()
