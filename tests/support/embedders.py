"""Tiny random embedding models, laid out as sentence-transformers saves them."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from rowmill.models.synthetic import write_random_checkpoint

MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP = 2, 3
HIDDEN = 64
TINY_BERT = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 64,
}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_encoder(folder):
    """A cased BERT whose tokens are single characters."""
    write_random_checkpoint(folder, TINY_BERT)
    characters = string.ascii_letters + string.digits
    pieces = [*MARKS, *characters, *string.punctuation, *(f"##{c}" for c in characters)]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {f"{mark[1:-1].lower()}_token": mark for mark in MARKS}
    write_json(folder / "tokenizer_config.json", names | {"do_lower_case": False})
    return folder


def write_modules(folder, pooling=None, after=("Normalize",), transformer=None, **named):
    """`after` has the classes that follow the pooling. `named` holds the prompts."""
    kinds = ["Transformer", "Pooling", *after]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{k}",
        }
        for index, (k, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 24} | (transformer or {}))
    write_json(folder / "config_sentence_transformers.json", named)
    modes = pooling or {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": HIDDEN} | modes)
    return folder


def write_dense(folder, inputs, outputs, activation="activation.Tanh"):
    """Gives its weight and its bias."""
    config = {"in_features": inputs, "out_features": outputs, "bias": True}
    write_json(
        folder / "config.json", config | {"activation_function": f"torch.nn.modules.{activation}"}
    )
    random = np.random.default_rng(outputs)
    weight = random.normal(0, inputs**-0.5, (outputs, inputs)).astype(np.float32)
    bias = random.normal(0, 0.3, outputs).astype(np.float32)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "model.safetensors")
    return weight, bias


def write_embedder(folder):
    """Mean pooling, normalised, of at most 24 tokens, with a prompt named query."""
    return write_modules(write_encoder(folder), prompts={"query": "q: "})
