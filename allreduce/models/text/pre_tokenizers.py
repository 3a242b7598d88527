"""How byte-level BPE cuts text into words before it merges. A GGUF file only names the way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each cuts up what the one before it gave.
    composes: bool = False  # The text is put in Unicode's form NFC first.
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says.


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _SPACES])

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _SPACES])

_BY_NAMES = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "olmo"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), composes=True),
    ("tekken",): PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
}
PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names}
