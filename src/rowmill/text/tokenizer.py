"""A checkpoint's tokenizer: text to ids and back."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import tokenizers

from rowmill.text.files import read_backend, read_chat_template, read_settings, special_names

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def mend(text: str) -> str:
    """Join surrogate pairs, and put U+FFFD in place of a lone surrogate."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        settings = read_settings(self.folder)
        self.backend: tokenizers.Tokenizer = read_backend(self.folder, settings)
        self.chat_template = read_chat_template(self.folder, settings)
        self.names = special_names(settings)  # such as "bos_token", to its spelling
        self.added: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in self.added.items() if entry.special)
        self.end_token = self._named("eos_token")
        self.start = self._start_tokens(settings.get("add_bos_token"))
        decoder = self.backend.decoder
        state = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._byte_level = '"ByteLevel"' in state
        self._byte_fallback = '"ByteFallback"' in state
        self._pieces: dict[int, str | bytes] = {}

    @cached_property
    def size(self) -> int:
        """One more than the highest id. A model's vocabulary may be padded beyond it."""
        base: int = self.backend.get_vocab_size(with_added_tokens=False)
        return max(base, max(self.added, default=-1) + 1)

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        """Spelled-out control tokens count as such. `start` asks for the model's start token."""
        ids: list[int] = self.backend.encode(mend(text), add_special_tokens=False).ids
        return self.started(ids) if start else ids

    def encode_all(self, texts: Iterable[str]) -> list[list[int]]:
        """`encode` for each, in one call that lets other threads run."""
        batch = self.backend.encode_batch_fast(list(map(mend, texts)), add_special_tokens=False)
        return [encoding.ids for encoding in batch]

    def started(self, ids: list[int]) -> list[int]:
        """Put the start token in front, if the model uses one and it is not there yet."""
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def token_ends(self, text: str, most: int) -> list[int]:
        """Where each of the first `most` tokens ends. Reads little more of `text` than that."""
        reach = 8 * most + 256
        while True:
            spans = self.backend.encode(mend(text[:reach]), add_special_tokens=False).offsets
            if reach >= len(text) or len(spans) > most + 8:  # the last few may be cut short
                return [end for _, end in spans[:most]]
            reach *= 4

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens and ids beyond the vocabulary give no text."""
        data = b"".join(self.token_bytes(token) for token in ids if token not in self.special)
        text = data.decode("utf-8", "replace")
        return text.removeprefix(" ") if self.pads_start else text

    def token_bytes(self, token: int) -> bytes:
        """What a token spells in the middle of a text, which may be part of a character."""
        if token in self.added and not (self._byte_fallback and token not in self.special):
            content: str = self.added[token].content
            return content.encode()
        spelling = self.backend.id_to_token(token) if 0 <= token < 2**32 else None
        if spelling is None:
            return b""
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF.__getitem__, spelling))
            except KeyError:
                return str(spelling).encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return self._spell(["a", spelling])[1:].encode()

    def piece(self, token: int) -> str | bytes:
        """A token's share of the output: text, or bytes if they are no whole characters."""
        piece = self._pieces.get(token)
        if piece is None:
            data = b"" if token in self.special else self.token_bytes(token)
            try:
                piece = data.decode()
            except UnicodeDecodeError:
                piece = data
            self._pieces[token] = piece
        return piece

    @cached_property
    def pads_start(self) -> bool:
        """Whether a text's first space is an artefact, as in SentencePiece."""
        return not self._byte_level and self._spell(["\u2581a"]) in ("a", "\u2581a")

    def _spell(self, spellings: list[str]) -> str:
        decoder = self.backend.decoder
        return str(decoder.decode(spellings)) if decoder else " ".join(spellings)

    def _named(self, name: str) -> int | None:
        return self.backend.token_to_id(self.names[name]) if name in self.names else None

    def _start_tokens(self, add_bos_token: object) -> list[int]:
        """What the tokenizer puts before a text. What it puts after would end the prompt."""
        if not (self.folder / "tokenizer.json").exists():
            bos = self._named("bos_token")
            return [bos] if add_bos_token and bos is not None else []
        probe = self.backend.encode("a")
        added: list[int] = probe.special_tokens_mask
        return list(probe.ids[: added.index(0) if 0 in added else 1])


def template_of(tokenizer: Tokenizer) -> str:
    """Its chat template. Empty for a model that has none, and for the mock's tokenizer."""
    return getattr(tokenizer, "chat_template", None) or ""
