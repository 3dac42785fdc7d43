"""BERT and XLM-RoBERTa: encoders, with attention in both directions and no output head."""

from dataclasses import dataclass

from rowmill.backends.protocol import Ops, T
from rowmill.backends.weights import Activation, Attention, Linear, Norm, Part, Table
from rowmill.models.architectures.blocks import Mixer, Mlp
from rowmill.models.architectures.decoder import MAX_LAYERS, Decoder, Layer
from rowmill.models.config import ConfigReader

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class EncoderLayer(Layer):
    """Its norms replace the residual stream, where a decoder's leave it as it is."""

    after_mixer: Norm
    after_mlp: Norm
    first_norm: Norm | None  # of the embedding

    def forward(self, ops: Ops[T], x: T, outputs_only: bool) -> T:
        x = ops.normalise(x, self.first_norm) if self.first_norm else x
        x = ops.normalise(self.mixer.forward(ops, x, outputs_only), self.after_mixer)
        return ops.normalise(self.mlp.forward(ops, x), self.after_mlp)


def bert(config: ConfigReader) -> Decoder:
    return _encoder(config, skipped=0)


def xlm_roberta(config: ConfigReader) -> Decoder:
    """Its positions start after the id of the padding token."""
    return _encoder(config, skipped=config.size("pad_token_id", 1, least=0) + 1)


def _encoder(config: ConfigReader, skipped: int) -> Decoder:
    config.expect("is_decoder", False)
    config.expect("add_cross_attention", False)
    config.expect("position_embedding_type", "absolute")
    config.expect("hidden_act", *_ACTIVATIONS)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    config.check_divides("num_attention_heads", heads, "hidden_size", hidden)
    inner, size = config.size("intermediate_size"), hidden // heads
    depth = config.size("num_hidden_layers", most=MAX_LAYERS)
    activation = _ACTIVATIONS[config.values.get("hidden_act") or "gelu"]

    def norm(module: str) -> Norm:
        return Norm(f"{module}.LayerNorm", hidden, config.number("layer_norm_eps", 1e-12), True)

    def dense(module: str, inputs: int, outputs: int, activation: Activation = "none") -> Linear:
        return Linear((Part(f"{module}.dense", outputs),), inputs, True, activation)

    def layer(index: int) -> Layer:
        base = f"encoder.layer.{index}"
        qkv = tuple(Part(f"{base}.attention.self.{n}", hidden) for n in ("query", "key", "value"))
        # No later step reads a layer's keys and values, so the layers take turns in one cache.
        attention = Attention(0, heads, heads, size, size**-0.5, causal=False)
        out = dense(f"{base}.attention.output", hidden, hidden)
        up = dense(f"{base}.intermediate", hidden, inner, activation)
        return EncoderLayer(
            Mixer(None, Linear(qkv, hidden, True), attention, out),
            Mlp(None, up, dense(f"{base}.output", inner, hidden)),
            norm(f"{base}.attention.output"),
            norm(f"{base}.output"),
            None if index else norm("embeddings"),
        )

    context = config.size("max_position_embeddings", 512, least=skipped + 1) - skipped
    types = Table("embeddings.token_type_embeddings", config.size("type_vocab_size", 2), hidden)
    return Decoder(
        tokens=Table("embeddings.word_embeddings", config.size("vocab_size"), hidden),
        positions=Table(
            "embeddings.position_embeddings",
            context,
            hidden,
            skipped=skipped,
            plus_first_row_of=types,
        ),
        layers=[layer(index) for index in range(depth)],
        final_norm=None,
        head=None,
        context=context,
    )
