"""How each byte-level tokenizer splits a text into words, by llama.cpp's name for that.

A GGUF file holds only the name. The patterns are those of the models' own tokenizer.json.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is not built from merges
    composed: bool = False  # the text is first brought to Unicode's NFC
    starts: bool = False  # with the start token, unless the file says otherwise


_CL100K = Splitting((_by_letters(_DIGITS),))
_NAMES = {
    "gpt-2 phi-2 gigachat mellum a.x-4.0 trillion granite-docling roberta-bpe": Splitting((_GPT2,)),
    "olmo mpt": Splitting((_GPT2,), composed=True),
    "smollm refact starcoder codeshell minerva-7b": Splitting((_DIGIT, _GPT2)),
    "dbrx smaug-bpe": _CL100K,
    "llama-bpe llama3 llama-v3 midm-2.0 lfm2": replace(_CL100K, whole_words=True, starts=True),
    "qwen2 deepseek-r1-qwen megrez": Splitting((_by_letters(_DIGIT),), composed=True),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),), composed=True),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), whole_words=True, starts=True),
    "gpt-4o": Splitting((_by_case(_DIGITS, f"(?i:{_ENDINGS})?"),), whole_words=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
}
SPLITTINGS: Mapping[str, Splitting] = {
    name: splitting for names, splitting in _NAMES.items() for name in names.split()
}
# For a file that names none, as Ollama's often do: all of a family's models use the same.
USUAL = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    "mistral3": "tekken",
    "olmo3": "dbrx",
    "lfm2": "lfm2",
    "gpt2": "gpt-2",
}
