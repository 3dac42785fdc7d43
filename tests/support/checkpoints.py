"""Tiny random checkpoints and adapters, made without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rowmill.backends.weights import Linear
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.synthetic import write_random_checkpoint

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_CORPUS = """system
user
assistant
positive
negative
yes
no
Is the sentiment of this review positive or negative? Answer with one word, yes or no.
The kettle is great and it works well, but the lid was late and that is not what they said.
"""


def write_tokenizer(folder, vocabulary=384):
    """A byte-level BPE with a ChatML template. It encodes any text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder, seed=0, **options):
    """A tiny Llama with a tokenizer. `options` replace entries of its config."""
    config = TINY_LLAMA | options
    write_random_checkpoint(folder, config, seed)
    write_tokenizer(folder, config["vocab_size"])
    return folder


def write_adapter(
    folder, model, seed=0, rank=4, targets=("q_proj", "v_proj", "down_proj"), **options
):
    """A LoRA adapter for the checkpoint in `model`, strong enough to change its output."""
    random = np.random.default_rng(seed)
    tensors = {}
    for weight in build_network(read_config(model)).weights:
        for part in weight.parts if isinstance(weight, Linear) else ():
            if part.name.rpartition(".")[2] in targets:
                name = f"base_model.model.{part.name}"
                down = random.normal(0, weight.inputs**-0.5, (rank, weight.inputs))
                up = random.normal(0, 0.5 * rank**-0.5, (part.outputs, rank))
                tensors[f"{name}.lora_A.weight"] = down.astype(np.float32)
                tensors[f"{name}.lora_B.weight"] = up.astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
