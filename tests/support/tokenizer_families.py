"""Tiny tokenizers with the habits of the model families."""

import json

from support.checkpoints import write_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = ["Note the pebble was late, the fee is lost. Urgent or routine? INST user assistant"] * 3

# Starts with the start token, reads the date and trims, in the manner of Llama 3.
DATED = """{{ bos_token }}system
Today is {{ strftime_now('%Y') }}.<|im_end|>
{% for m in messages %}
  {% if m.role == 'tool' %}{{ m.content | tojson }}{% continue %}{% endif %}
<|im_start|>{{ m.role }}

{{ m.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant

{% endif %}"""

# Drops earlier thoughts, and can turn thinking off, in the manner of Qwen3.
THINKING = """{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}
{% generation %}{{ m.content.split('</think>')[-1] }}{% endgeneration %}
{% else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"""

# Has no system turn, and a space before the reply, in the manner of the first Mistral.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('only user and assistant') }}{% endif %}{% endfor %}"
)


def change_settings(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def write_dated(folder):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = starting_with("<|im_start|>")
    tokenizer.save(str(folder / "tokenizer.json"))
    change_settings(folder, chat_template=DATED)


def write_thinking(folder):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(THINKING)


def write_sentencepiece(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=100, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    state = json.loads(tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    state["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(state))
    tokenizer.post_processor = starting_with("<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": BRACKETS,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def starting_with(token):
    return processors.TemplateProcessing(single=f"{token} $A", special_tokens=[(token, 1)])


WRITERS = {
    "chatml": write_tokenizer,
    "dated": write_dated,
    "thinking": write_thinking,
    "sentencepiece": write_sentencepiece,
}
