"""The tokenizer, the chat template and the end tokens of a GGUF file, as Transformers has them."""

import base64
import itertools
from collections.abc import Iterator
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from rowmill.errors import RefusedError
from rowmill.models.gguf.header import MAX_VALUES
from rowmill.models.gguf.model import GgufModel
from rowmill.models.gguf.splitting import SPLITTINGS, USUAL
from rowmill.models.gguf.templates import chat_format
from rowmill.models.tensors import damaged

_SPACE = "\u2581"
_LONGEST_PIECE = 512  # characters
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# Transformers' name for a token, and GGUF's, in which "seperator" is spelled so.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
# A file states one end token, where generation_config.json had a list. These are the others.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)


class Vocabulary:
    """`size` is the number of rows in the model's table of tokens."""

    def __init__(self, model: GgufModel, size: int) -> None:
        self._model, self._keys = model, model.section("tokenizer.ggml.")
        tokens = self._list("tokens", str)
        if not tokens:
            raise RefusedError(f"{model.label} holds no tokenizer. Use another file of the model.")
        types = self._list("token_type", int, len(tokens)) or [TokenType.NORMAL] * len(tokens)
        self._scores = self._list("scores", int | float, len(tokens)) or [0.0] * len(tokens)
        count = min(size, len(tokens))
        while count > 1 and types[count - 1] == TokenType.UNUSED:  # padding, which spells nothing
            count -= 1
        self._tokens: list[str] = tokens[:count]
        self._types: list[int] = types[:count]
        self._added = {
            token: index
            for index, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if token and (kind in _SPECIAL or kind == TokenType.USER_DEFINED)
        }
        self.notes: list[str] = []  # what had to be assumed, for the user
        self._starts = False  # whether a text gets the start token, as `_framed` decides
        self.tokenizer = self._tokenizer()
        self.chat_template = self._chat_template()

    def _tokenizer(self) -> Tokenizer:
        keys = self._keys
        makers = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._sentencepiece,
            "bert": self._wordpiece,
            "t5": self._unigram,
        }
        kind = "gemma4" if keys.values.get("pre") == "gemma4" else str(keys.values.get("model"))
        if kind not in makers:
            raise RefusedError(
                f"{self._model.label} has a tokenizer of the kind {kind!r:.80}, and rowmill reads "
                f"{', '.join(makers)}. Use the model's original safetensors."
            )
        try:
            tokenizer = makers[kind]()
            tokenizer.add_tokens([self._added_token(*pair) for pair in self._added.items()])
        except (RefusedError, KeyboardInterrupt):
            raise
        except BaseException as error:  # the library raises nothing narrower, and may panic
            how = f"its tokenizer cannot be built ({error!s:.200})"
            raise damaged(self._model.label, how) from error
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """The contents of tokenizer_config.json."""
        ids = {name: self._id(key) for name, key in _NAMED.items()}
        settings: dict[str, Any] = {
            f"{name}_token": self._tokens[token] for name, token in ids.items() if token is not None
        }
        return settings | {"chat_template": self.chat_template}

    def _chat_template(self) -> str | None:
        template = self._model.metadata.get("tokenizer.chat_template")
        if not template and (usual := chat_format(self._model.origin.chat_hint)):
            template = "{{ bos_token }}" * self._starts + usual.template
            self.notes.append(f"It holds no chat template, so it gets a plain {usual.name} one.")
        return template if isinstance(template, str) else None

    def end_tokens(self) -> list[int]:
        stated = [*map(self._id, ("eos", "eot", "eom")), *self._list("eos_token_ids", int)]
        # In gpt-oss, <|end|> closes the thoughts, and the answer follows.
        names = [n for n in _ENDS if n != "<|end|>" or "<|return|>" not in self._added]
        ends = (*stated, *map(self._added.get, names))
        return sorted({end for end in ends if end is not None and 0 <= end < len(self._tokens)})

    def _byte_level(self) -> Tokenizer:
        name, model_type = self._splitting_name(), self._model.architecture
        # From 3.1 on, Granite has a long context and no longer parts digits first. The converter's
        # sample text does not show that, so it names StarCoder's way for them all.
        context = self._model.section(f"{model_type}.").size("context_length", 1)
        if name == "refact" and model_type.startswith("granite") and context > 4096:
            name = "gpt-2"
        splitting = SPLITTINGS[name]
        model = models.BPE(self._ids(), self._merges(), ignore_merges=splitting.whole_words)
        tokenizer = Tokenizer(model)
        if self._keys.flag("normalizer.nfc", splitting.composed):
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = splitters.Sequence(
            [
                *(splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
                splitters.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return self._framed(tokenizer, starts=splitting.starts)

    def _splitting_name(self) -> str:
        model, name = self._model, str(self._keys.values.get("pre") or "default")
        usual = "llama-bpe" if "<|eot_id|>" in self._added else USUAL.get(model.architecture)
        if name == "default" and usual:
            self.notes.append(f"It names no pre-tokenizer, so it gets its family's, {usual}.")
            return usual
        if name not in SPLITTINGS:
            raise RefusedError(
                f"{model.label} has an unknown pre-tokenizer, {name!r:.80}, so its texts would be "
                "split into the wrong tokens. Use a newer file, or the model's original "
                f"safetensors. rowmill knows: {', '.join(SPLITTINGS)}."
            )
        return name

    def _sentencepiece(self) -> Tokenizer:
        keys, ids = self._keys, self._ids()
        # Gemma 4 lists its merges. The others rank them by the scores of their results.
        gemma4 = self._model.architecture == "gemma4" or keys.values.get("model") != "llama"
        merges = self._merges() if gemma4 else self._scored_merges(ids)
        unknown = self._tokens[self._unknown()]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer, spaces = Tokenizer(model), normalizers.Replace(" ", _SPACE)
        pads = keys.flag("add_space_prefix", not gemma4)
        if pads and keys.values.get("metaspace.prepend_scheme") in ("first", "always"):
            scheme = keys.values["metaspace.prepend_scheme"]
            tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)
        else:
            steps = [normalizers.Prepend(_SPACE), spaces] if pads else [spaces]
            tokenizer.normalizer = normalizers.Sequence(steps)
        undoing = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(undoing + [decoders.Strip(" ", 1, 0)] * pads)
        return self._framed(tokenizer, starts=True)

    def _wordpiece(self) -> Tokenizer:
        """The file marks the pieces that start a word, where the original marked the others."""
        self._tokens = [
            token if kind in _SPECIAL else token[1:] if token[:1] == _SPACE else f"##{token}"
            for token, kind in zip(self._tokens, self._types, strict=True)
        ]
        self._added = {self._tokens[index]: index for index in self._added.values()}
        model = models.WordPiece(self._ids(), unk_token=self._tokens[self._unknown()])
        tokenizer = Tokenizer(model)
        words = (t for t in self._tokens if t.isascii() and t not in self._added)
        lower = self._keys.flag("normalizer.lowercase", all(t == t.lower() for t in words))
        accents = self._keys.flag("normalizer.strip_accents", lower)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower, strip_accents=accents)
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        marks = [(mark, self._added[mark]) for mark in ("[CLS]", "[SEP]") if mark in self._added]
        if len(marks) < 2:
            return self._framed(tokenizer, starts=True, ends=True)
        tokenizer.post_processor = processors.BertProcessing(marks[1], marks[0])
        return tokenizer

    def _unigram(self) -> Tokenizer:
        keys = self._keys
        steps: list[normalizers.Normalizer] = []
        pieces = list(zip(self._tokens, map(float, self._scores), strict=False))
        tokenizer = Tokenizer(models.Unigram(pieces, self._unknown()))
        if table := keys.items("precompiled_charsmap"):
            as_text = isinstance(table[0], str)  # as Ollama writes it
            data = base64.b64decode("".join(table)) if as_text else bytes(b & 255 for b in table)
            steps.append(normalizers.Precompiled(data))
        if keys.flag("remove_extra_whitespaces"):
            steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        scheme = "always" if keys.flag("add_space_prefix", True) else "never"
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return self._framed(tokenizer, starts=True, ends=True)

    def _framed(self, tokenizer: Tokenizer, *, starts: bool, ends: bool = False) -> Tokenizer:
        """With the tokens that go around a text. The arguments hold unless the file has its own."""
        first = self._id("bos") if self._keys.flag("add_bos_token", starts) else None
        self._starts = first is not None
        last = self._id("eos") if self._keys.flag("add_eos_token", ends) else None
        marks = {
            name: token for name, token in (("bos", first), ("eos", last)) if token is not None
        }
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[name for name in ("bos", "$A", "eos") if name == "$A" or name in marks],
            special_tokens=[
                {"id": name, "ids": [token], "tokens": [self._tokens[token]]}
                for name, token in marks.items()
            ],
        )
        return tokenizer

    def _added_token(self, token: str, index: int) -> AddedToken:
        # Phi-3's markup swallows the white space after it, which the file does not record.
        phi3 = self._model.architecture == "phi3" and self._keys.values["model"] == "llama"
        swallows = phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        # The converter takes the flag off Gemma 4's markup, so that llama.cpp prints it.
        markup = self._model.architecture == "gemma4" and ("<|" in token or "|>" in token)
        special = markup or self._types[index] in _SPECIAL
        return AddedToken(token, special=special, normalized=False, rstrip=swallows)

    def _ids(self) -> dict[str, int]:
        """A spelling that comes again is set apart, so that every id has one."""
        ids: dict[str, int] = {}
        for index, token in enumerate(self._tokens):
            ids[token if token and token not in ids else f"[UNUSED{index}]"] = index
        return ids

    def _merges(self) -> list[tuple[str, str]]:
        if not (listed := self._list("merges", str)):
            raise damaged(self._model.label, "its tokenizer has no merges")
        return [(left, right) for left, _, right in (merge.partition(" ") for merge in listed)]

    def _scored_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Every way to join two pieces into a third. The best score leads, then the lowest id."""

        def joins() -> Iterator[tuple[str, str]]:
            for index in sorted(range(len(self._tokens)), key=lambda i: -self._scores[i]):
                token = self._tokens[index]
                if self._types[index] == TokenType.NORMAL and len(token) <= _LONGEST_PIECE:
                    halves = ((token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1))
                    yield from ((a, b) for a, b in halves if a in ids and b in ids)

        merges = list(itertools.islice(joins(), MAX_VALUES))
        if len(merges) == MAX_VALUES:
            raise damaged(self._model.label, f"its tokenizer has over {MAX_VALUES:,} merges")
        return merges

    def _unknown(self) -> int:
        if TokenType.UNKNOWN in self._types:
            return self._types.index(TokenType.UNKNOWN)
        return self._id("unknown") or self._added.get("[UNK]", 0)

    def _id(self, name: str) -> int | None:
        token = self._keys.values.get(f"{name}_token_id")
        return token if type(token) is int and 0 <= token < len(self._tokens) else None

    def _list(self, name: str, kind: Any, least: int = 0) -> list[Any]:
        values = self._keys.items(name)
        if values and (not isinstance(values[0], kind) or len(values) < least):
            raise damaged(self._model.label, f"its tokenizer's {name} do not fit its tokens")
        return values
