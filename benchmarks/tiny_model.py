"""A tiny random chat model, and made-up sentences like those that trained its tokenizer."""

import json
import random
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from rowmill.models.synthetic import write_random_checkpoint

_WORDS = [
    "the",
    "kettle",
    "lid",
    "handle",
    "water",
    "boils",
    "fast",
    "slowly",
    "leaks",
    "works",
    "well",
    "badly",
    "never",
    "always",
    "again",
    "great",
    "awful",
    "fine",
    "cheap",
    "heavy",
    "light",
    "broke",
    "after",
    "week",
    "month",
    "year",
    "positive",
    "negative",
    "café",
    "naïve",
]
_CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def sentence(generator: random.Random) -> str:
    return " ".join(generator.choices(_WORDS, k=generator.randint(4, 30))).capitalize() + "."


def write_model(folder: Path, hidden: int, layers: int) -> Path:
    generator, tokenizer = random.Random(0), ByteLevelBPETokenizer()
    texts = [sentence(generator) for _ in range(200)]
    tokenizer.train_from_iterator(texts, 512, special_tokens=_CONTROLS, show_progress=False)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 512}
    config |= {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": layers}
    config |= {"num_attention_heads": hidden // 64, "max_position_embeddings": 4096}
    write_random_checkpoint(folder, config | {"rms_norm_eps": 1e-5, "eos_token_id": 0})
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": _TEMPLATE, "eos_token": _CONTROLS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    return folder
