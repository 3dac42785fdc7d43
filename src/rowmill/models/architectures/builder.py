"""The blocks that most decoders have, under the names that Transformers usually gives them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from rowmill.backends.weights import (
    Activation,
    Attention,
    Expert,
    Experts,
    Linear,
    Norm,
    Part,
    Stacked,
    Table,
)
from rowmill.models.architectures.blocks import Mixer, Mlp
from rowmill.models.architectures.decoder import MAX_LAYERS, Decoder, Layer
from rowmill.models.config import ConfigReader
from rowmill.models.rope import Rope

MAX_EXPERTS = 1024  # in a layer
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_OLDER_KINDS = {"attention": FULL, "mamba": RECURRENT}
_GATED: dict[str, Activation] = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}


class Builder:
    """A family asks for its blocks in the order of its layers, and replaces what differs in them.

    No backend scales anything. A tied table cannot take `embedding_scale`, so the residual stream
    is kept divided by it: whatever is added to the stream is divided too, and the norms that read
    the stream divide their epsilon by its square. That leaves every norm's result as it was.
    """

    def __init__(
        self,
        config: ConfigReader,
        *,
        eps: str = "rms_norm_eps",
        activation: str = "hidden_act",
        plus_one: bool = False,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
    ) -> None:
        self.config = config
        self.hidden = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers", most=MAX_LAYERS)
        self.context = config.size("max_position_embeddings")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.hidden // self.heads)
        self.eps = config.number(eps, 1e-6)
        config.expect(activation, *_GATED)
        self.activation = _GATED[config.values.get(activation) or "silu"]
        self.next_state = count().__next__
        self._next_cache = count().__next__
        self._plus_one = plus_one
        self.embedding_scale = embedding_scale
        self._joining_scale = residual_scale / embedding_scale
        self.long_after: int | None = None  # set by the first attention that has a LongRoPE

    def layer_types(self, default: Callable[[int], str], *allowed: str) -> list[str]:
        config = self.config
        kinds = [default(index) for index in range(self.depth)]
        if config.has("layer_types"):
            kinds = [_OLDER_KINDS.get(str(k), k) for k in config.items("layer_types", self.depth)]
        if any(kind not in allowed for kind in kinds):
            raise config.unsupported("layer_types", f"implements only {' and '.join(allowed)}")
        if FULL not in kinds and SLIDING not in kinds:
            raise config.unsupported("layer_types", "needs a layer that attends")
        return kinds

    def every(self, period: int, others: str) -> list[str]:
        """The layers' kinds. Unless the config lists them, every `period`th attends in full."""
        return self.layer_types(lambda i: others if (i + 1) % period else FULL, FULL, others)

    def window(self, kind: str = SLIDING) -> int | None:
        if kind != SLIDING or not self.config.has("sliding_window"):
            return None
        window = self.config.size("sliding_window")
        return window if window < self.context else None

    def norm(self, name: str, size: int) -> Norm:
        return Norm(name, size, self.eps, plus_one=self._plus_one)

    def stream_norm(self, name: str) -> Norm:
        """A norm that reads the residual stream."""
        return replace(self.norm(name, self.hidden), eps=self.eps / self.embedding_scale**2)

    def post_norm(self, name: str) -> Norm:
        """A norm whose result is added to the residual stream."""
        return replace(self.norm(name, self.hidden), scale=self._joining_scale)

    def out(self, name: str, inputs: int, bias: bool = False) -> Linear:
        """A matrix whose result is added to the residual stream."""
        return Linear((Part(name, self.hidden),), inputs, bias, scale=self._joining_scale)

    def attention(
        self,
        rope: Rope | None,
        *,
        window: int | None = None,
        scale: float | None = None,
        norms: str | None = None,
        kv_heads: int | None = None,
        head_size: int | None = None,
    ) -> Attention:
        """With a cache of its own. `norms` names the layer, if it has a norm on each head."""
        kv_heads, size = kv_heads or self.kv_heads, head_size or self.head_size
        self.config.check_divides(
            "num_key_value_heads", kv_heads, "num_attention_heads", self.heads
        )
        attention = Attention(
            self._next_cache(),
            self.heads,
            kv_heads,
            size,
            scale or size**-0.5,
            q_norm=self.norm(f"{norms}.self_attn.q_norm", size) if norms else None,
            k_norm=self.norm(f"{norms}.self_attn.k_norm", size) if norms else None,
            window=window,
        )
        if rope is None:
            return attention
        attention = replace(attention, rope=rope.frequencies)
        if rope.long_after and rope.long_after < self.context:
            self.long_after = rope.long_after
            attention = replace(attention, long_rope=rope.long)
        if 2 * len(rope.frequencies) < size:
            return replace(attention, rope_gain=rope.gain)
        return replace(attention, scale=attention.scale * rope.gain**2)  # once for q, once for k

    def mixer(
        self, base: str, attention: Attention, *, bias: bool = False, out_bias: bool | None = None
    ) -> Mixer:
        queries, keys = (n * attention.head_size for n in (attention.heads, attention.kv_heads))
        sizes = {"q": queries * (1 + attention.gated), "k": keys, "v": keys}
        parts = tuple(Part(f"{base}.self_attn.{name}_proj", size) for name, size in sizes.items())
        return Mixer(
            self.stream_norm(f"{base}.input_layernorm"),
            Linear(parts[:1] if attention.borrowed else parts, self.hidden, bias),
            attention,
            self.out(f"{base}.self_attn.o_proj", queries, bias if out_bias is None else out_bias),
        )

    def mlp_norm(self, base: str) -> Norm:
        return self.stream_norm(f"{base}.post_attention_layernorm")

    def mlp(
        self,
        base: str,
        *,
        name: str = "mlp",
        ups: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        inner: int | None = None,
        bias: bool = False,
    ) -> Mlp:
        """`ups` names the gate and the up matrix, or one that holds both."""
        inner = inner or self.config.size("intermediate_size")
        parts = tuple(Part(f"{base}.{name}.{up}", 2 * inner // len(ups)) for up in ups)
        up = Linear(parts, self.hidden, bias, self.activation)
        return Mlp(self.mlp_norm(base), up, self.out(f"{base}.{name}.{down}", inner, bias))

    def experts(
        self, base: str, router: str, inner: int, *, active: str = "num_experts_per_tok"
    ) -> Experts:
        """`base` names the module that holds `experts` and the router."""
        config = self.config
        name = "num_local_experts" if config.has("num_local_experts") else "num_experts"
        total, stack = config.size(name, most=MAX_EXPERTS), f"{base}.experts"

        def part(index: int, name: str, size: int, stacked: str, of: int, first: int = 0) -> Part:
            place = Stacked(f"{stack}.{stacked}_proj", index, total, of, first)
            return Part(f"{stack}.{index}.{name}_proj", size, stacked=place)

        def expert(index: int) -> Expert:
            gate = part(index, "gate", inner, "gate_up", 2 * inner)
            up = part(index, "up", inner, "gate_up", 2 * inner, first=inner)
            down = part(index, "down", self.hidden, "down", self.hidden)
            return Expert(
                Linear((gate, up), self.hidden, activation=self.activation, adaptable=False),
                Linear((down,), inner, scale=self._joining_scale, adaptable=False),
            )

        return Experts(
            Linear((Part(f"{base}.{router}", total),), self.hidden, adaptable=False),
            tuple(expert(index) for index in range(total)),
            config.size(active, most=total),
        )

    def table(self) -> Table:
        return Table("model.embed_tokens", self.config.size("vocab_size"), self.hidden)

    def head(self, tokens: Table, cap: float | None = None) -> Linear:
        tied = tokens if self.config.flag("tie_word_embeddings") else None
        head = Linear((Part("lm_head", tokens.rows),), self.hidden, tied=tied)
        return replace(head, activation="soft_cap", limit=cap) if cap else head

    def decoder(
        self,
        layer: Callable[[int, str], Layer],
        *,
        final_norm: str = "model.norm",
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> Decoder:
        """`layer` is given each layer's index and name."""
        tokens = self.table()
        return Decoder(
            tokens=tokens,
            layers=[layer(index, f"model.layers.{index}") for index in range(self.depth)],
            final_norm=replace(self.stream_norm(final_norm), scale=logit_scale),
            head=self.head(tokens, logit_cap),
            context=self.context,
            stream_scale=self.embedding_scale,
            long_after=self.long_after,
        )

    def normed_after(self, base: str, mixer: Mixer, mlp: Mlp) -> tuple[Mixer, Mlp]:
        """The same blocks with a norm on each one's result, which takes over its matrix's scale."""
        after_mixer = self.post_norm(f"{base}.post_attention_layernorm")
        after_mlp = self.post_norm(f"{base}.post_feedforward_layernorm")
        before_mlp = self.stream_norm(f"{base}.pre_feedforward_layernorm")
        return (
            replace(mixer, out=replace(mixer.out, scale=1.0), post_norm=after_mixer),
            Mlp(before_mlp, mlp.up, replace(mlp.down, scale=1.0), after_mlp),
        )
