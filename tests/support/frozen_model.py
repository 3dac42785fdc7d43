"""A tiny Llama and an adapter whose bytes never change: stored journals hold their digests.

No random generator and no library's serialiser is used, since those differ between versions.
"""

import json
import math
import struct

from tokenizers.pre_tokenizers import ByteLevel

WIDTH = 64
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }} {{ m['content'] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def write_frozen_model(folder):
    vocabulary = CONTROLS + sorted(ByteLevel.alphabet())
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    }
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, "content": text, "special": True, **plain}
            for id_, text in enumerate(CONTROLS)
        ],
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(vocabulary)}, "merges": []},
    }
    layer = "model.layers.0"
    matrices = [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"]
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (len(vocabulary), WIDTH))
    shapes |= dict.fromkeys(matrices, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    return _write(
        folder,
        "model.safetensors",
        shapes,
        config=config,
        tokenizer=tokenizer,
        tokenizer_config={"eos_token": "<|im_end|>", "chat_template": TEMPLATE},
    )


def write_frozen_adapter(folder):
    name = "base_model.model.model.layers.0.mlp.down_proj"
    shapes = {f"{name}.lora_A": (4, WIDTH), f"{name}.lora_B": (WIDTH, 4)}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["down_proj"]}
    return _write(folder, "adapter_model.safetensors", shapes, adapter_config=config)


def _write(folder, weights, shapes, **documents):
    folder.mkdir()
    for name, document in documents.items():
        (folder / f"{name}.json").write_bytes(json.dumps(document).encode())
    header, values, state = {}, [], 1
    for name, shape in shapes.items():
        start = len(values)
        for _ in range(math.prod(shape)):
            state = state * 48271 % (2**31 - 1)
            values.append(1.0 if len(shape) == 1 else (state % 255 - 127) / 256)
        span = [4 * start, 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = struct.pack(f"<Q{len(text)}s{len(values)}f", len(text), text, *values)
    (folder / weights).write_bytes(data)
    return folder
