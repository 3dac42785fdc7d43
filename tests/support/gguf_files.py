"""Writes GGUF files with the gguf package, as llama.cpp's converter does."""

import hashlib
import json
import re
import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

# What the real converter wrote for each tiny family. benchmarks/gguf_families.py records it.
RECORD = Path(__file__).parents[1] / "models" / "gguf" / "fixtures" / "converted.json"
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_OWN_NAMES = {  # those that the converter does not take from the package's table
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mamba.dt_bias": "ssm_dt.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def write_gguf(path, metadata, tensors, types=None, **options):
    """`types` gives a tensor's ggml type from its name and its values."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[types(name, values) if types else "F32"]
        data = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_level_keys(folder, pre="gpt-2"):
    """The keys for the tokenizer of a checkpoint."""
    state = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    added = {token["content"]: token for token in state["added_tokens"]}
    ids = state["model"]["vocab"] | {content: token["id"] for content, token in added.items()}
    tokens, merges = sorted(ids, key=ids.get), state["model"]["merges"]
    kinds = {content: 3 if token["special"] else 4 for content, token in added.items()}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kinds.get(token, 1) for token in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": ids.get(settings.get("bos_token")),
        "tokenizer.ggml.eos_token_id": ids.get(settings.get("eos_token")),
        "tokenizer.chat_template": settings.get("chat_template"),
    }


def tiny_llama(folder):
    """The keys and the tensors for a checkpoint of `support.checkpoints.write_model`."""
    config = json.loads((folder / "config.json").read_text())
    keys = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
    }
    return keys | byte_level_keys(folder), convert(folder, "llama")


def fingerprint(tensors):
    """Changes when any value moves, within a tensor or to another."""
    return sum(
        float(np.random.default_rng(zlib.crc32(name.encode())).random(t.size) @ t.ravel())
        for name, t in tensors.items()
    )


def convert(folder, architecture, wanted=None):
    """A checkpoint's tensors under GGUF's names. `wanted` has the converter's names and shapes."""
    config = json.loads((folder / "config.json").read_text())
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors = gguf.get_tensor_name_map(kind, 64), {}
    for name, values in load_file(folder / "model.safetensors").items():
        values = _changed(name, values, architecture, config)
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        own = layer and _own_names(layer[2], values, architecture, config)
        if own:
            tensors |= {f"blk.{layer[1]}.{ending}": part for ending, part in own.items()}
        else:
            tensors[table.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    for name in set(wanted or ()) - set(tensors):
        block, fused, ending = name.rsplit(".", 2)
        parts = [tensors[f"{block}.{part}.{ending}"] for part in _FUSIONS[fused]]
        tensors[name] = np.concatenate(parts, axis=int(parts[0].ndim == 3))
    shapes = wanted or {name: values.shape for name, values in tensors.items()}
    return {name: np.ascontiguousarray(tensors[name]).reshape(shapes[name]) for name in shapes}


def _changed(name, values, architecture, config):
    if architecture in INTERLEAVED and (side := re.search(r"\.([qk])_proj", name)):
        heads = config["num_attention_heads" if side[1] == "q" else "num_key_value_heads"]
        halves = values.reshape(heads, 2, -1, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    shifts = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
    if shifts and name.endswith("norm.weight") and ".linear_attn." not in name:
        return values + 1
    if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
        return values.T
    if config["model_type"] == "xlm-roberta" and "position_embeddings" in name:
        return values[config["pad_token_id"] + 1 :]
    if ".linear_attn." in name and ".norm." not in name:
        axis, heads = int(".out_proj." in name), config["linear_num_value_heads"]
        values = np.moveaxis(values, axis, 0)
        count = heads if len(values) == heads else heads * config["linear_value_head_dim"]
        grouped = values[-count:].reshape(
            config["linear_num_key_heads"], -1, count // heads, *values.shape[1:]
        )
        tiled = grouped.swapaxes(0, 1).reshape(values[-count:].shape)
        values = np.moveaxis(np.concatenate([values[:-count], tiled]), 0, axis)
    return -np.exp(values) if name.endswith("A_log") else values


def _own_names(name, values, architecture, config):
    if name in _OWN_NAMES:
        return {_OWN_NAMES[name]: values}
    if stack := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        ending = "exps.bias" if stack[2] else "exps.weight"
        values = values.swapaxes(1, 2) if architecture == "gpt-oss" and not stack[2] else values
        if stack[1] == "down":
            return {f"ffn_down_{ending}": values}
        taking_turns = (values[:, ::2], values[:, 1::2])
        gate, up = taking_turns if architecture == "gpt-oss" else np.split(values, 2, axis=1)
        return {f"ffn_gate_{ending}": gate, f"ffn_up_{ending}": up}
    ending = "_shexp.weight" if config.get("num_local_experts") else ".weight"
    if name == "shared_mlp.input_linear.weight":
        return dict(zip((f"ffn_gate{ending}", f"ffn_up{ending}"), np.split(values, 2), strict=True))
    return {f"ffn_down{ending}": values} if name == "shared_mlp.output_linear.weight" else None


def pull(store, place="manifests/registry.ollama.ai/library/tiny/latest", **layers):
    """Leaves a model in a store as `ollama pull` does, and gives its manifest."""

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}"}

    for folder in (store / "blobs", (store / place).parent):
        folder.mkdir(parents=True, exist_ok=True)
    manifest = {
        "schemaVersion": 2,
        "config": blob("docker.container.image.v1+json", b'{"model_format": "gguf"}'),
        "layers": [blob(f"ollama.image.{kind}", data) for kind, data in layers.items()],
    }
    (store / place).write_text(json.dumps(manifest))
    return store / place
