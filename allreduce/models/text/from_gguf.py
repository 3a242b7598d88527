"""Builds a `Tokenizer` from a GGUF file's metadata, out of the parts of the `tokenizers` library.

A file has one of two kinds of BPE: byte-level ("gpt2") or SentencePiece ("llama"). What it leaves
out has llama.cpp's default.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.extras import require, wrap_errors
from allreduce.models.text.chat import ChatTemplate
from allreduce.models.text.tokenizer import SPACE, Encoder, Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # The types of tokens.
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")
_DEFAULT_ROLES = {"gpt2": {}, "llama": {"unknown": 0, "bos": 1, "eos": 2}}
_TEMPLATE_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
# A file names one EOS token, where its model may have several.
_ENDS_OF_TURNS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<EOT>",
    "</s>",
}

_MAX_PIECE_CHARACTERS = 512  # SentencePiece's own limit.


@dataclass(frozen=True)
class _PreTokenizer:
    """How a byte-level BPE cuts text into words before it merges."""

    patterns: tuple[str, ...]  # Each cuts up what the one before it gave.
    composes: bool = False  # The text is put in Unicode's form NFC first.
    whole_words: bool = False  # A word in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


# How byte-level BPE cuts text into words. A GGUF file has only the name of the pre-tokenizer.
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
    ("default",): _PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "olmo"): _PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): _PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): _PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): _PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): _PreTokenizer((_QWEN2,), composes=True),
    ("tekken",): _PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
}
_PRE_TOKENIZERS = {
    name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names
}


@dataclass(frozen=True)
class _TokenizerFields:
    """The keys under "tokenizer." in a GGUF file's metadata, each checked as it is read."""

    source: str
    metadata: Mapping[str, Any]

    def one(self, key: str, kind: type, default: Any = None) -> Any:
        """Return a key's value. Without a default, the key is required."""
        value = self.metadata.get(f"tokenizer.{key}", default)
        if type(value) is not kind:
            raise self.error(
                key, "is missing" if value is None else f"must be of type {kind.__name__}"
            )
        return value

    def many(self, key: str, *kinds: type, count: int | None = None) -> list[Any]:
        """Return a required list, whose items are of these types."""
        values: list[Any] = self.one(key, list)
        if not set(map(type, values)) <= set(kinds):
            raise self.error(key, f"must be a list of {kinds[0].__name__}")
        if count not in (None, len(values)):
            raise self.error(key, f"has {len(values)} values for {count} tokens")
        return values

    def has(self, key: str) -> bool:
        return f"tokenizer.{key}" in self.metadata

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.source}: tokenizer.{key} {problem}")


@dataclass(frozen=True)
class _Vocabulary:
    """The text and the type of each token, and the tokens with special roles."""

    pieces: list[str]
    types: list[int]
    roles: dict[str, int]  # The tokens of those `_ROLES` that the model has.

    def of_type(self, *kinds: int) -> set[int]:
        return {token for token, kind in enumerate(self.types) if kind in kinds}

    def of_role(self, *roles: str) -> set[int]:
        return {self.roles[role] for role in roles if role in self.roles}

    def stop_tokens(self) -> set[int]:
        # Not normal ones: to Qwen, "</s>" is a tag of HTML.
        marked = self.of_type(_CONTROL, _USER_DEFINED)
        ends = {token for token in marked if self.pieces[token] in _ENDS_OF_TURNS}
        return ends | self.of_role("eos", "eot", "eom")


def tokenizer_from_gguf(name: str, metadata: Mapping[str, Any], vocabulary: int) -> Tokenizer:
    """Return the tokenizer in a file's metadata. `vocabulary` is how many tokens the model has."""
    fields = _TokenizerFields(name, metadata)
    model = fields.one("ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        raise ModelError(f"{name} has no tokenizer: its metadata holds no vocabulary")
    if model not in _DEFAULT_ROLES:
        raise fields.error("ggml.model", f"is {model!r:.60}; only gpt2 and llama are supported")
    tokens = _read_vocabulary(fields, _DEFAULT_ROLES[model])
    encoder, adds_bos = _encoder(fields, model, tokens)
    _add_tokens(encoder, tokens)
    if fields.one("ggml.add_bos_token", bool, adds_bos):
        if "bos" not in tokens.roles:
            raise fields.error("ggml.bos_token_id", "is missing, but prompts must start with it")
        encoder.post_processor = require("tokenizers").processors.TemplateProcessing(
            single="bos $A", special_tokens=[("bos", tokens.roles["bos"])]
        )
    return Tokenizer(name, encoder, _template(fields, tokens), tokens.stop_tokens(), vocabulary)


def _read_vocabulary(fields: _TokenizerFields, default_roles: Mapping[str, int]) -> _Vocabulary:
    pieces = fields.many("ggml.tokens", str)
    types = [_NORMAL] * len(pieces)
    if fields.has("ggml.token_type"):
        types = fields.many("ggml.token_type", int, count=len(pieces))
    roles = {}
    for role in _ROLES:
        key = f"ggml.{role}_token_id"
        token = fields.one(key, int, default_roles.get(role, -1))
        if token in range(len(pieces)):
            roles[role] = token
        elif token not in (-1, 2**32 - 1):  # Either stands for none.
            raise fields.error(key, f"is {token}, but there are {len(pieces)} tokens")
    return _Vocabulary(pieces, types, roles)


def _encoder(fields: _TokenizerFields, model: str, tokens: _Vocabulary) -> tuple[Encoder, bool]:
    """Return an encoder, and whether its kind starts a prompt with BOS by default."""
    # Tokens that only pad the vocabulary are left out, and so have no text.
    padding = tokens.of_type(_UNUSED) - tokens.of_role(*_ROLES)
    ids = {piece: token for token, piece in enumerate(tokens.pieces) if token not in padding}
    if len(ids) + len(padding) != len(tokens.pieces):
        raise fields.error("ggml.tokens", "has a token twice")
    if model == "gpt2":
        return _byte_level_encoder(fields, ids)
    listed = fields.many("ggml.scores", float, int, count=len(tokens.pieces))
    scores = {tokens.pieces[token]: listed[token] for token in sorted(tokens.of_type(_NORMAL))}
    unknown = tokens.pieces[tokens.roles["unknown"]] if "unknown" in tokens.roles else None
    return _sentencepiece_encoder(fields, ids, scores, unknown)


def _byte_level_encoder(fields: _TokenizerFields, ids: dict[str, int]) -> tuple[Encoder, bool]:
    tokenizers = require("tokenizers")
    name = fields.one("ggml.pre", str, "") or "default"
    if name not in _PRE_TOKENIZERS:
        known = ", ".join(_PRE_TOKENIZERS)
        raise fields.error("ggml.pre", f"is {name!r:.60}; only these are supported: {known}")
    pre_tokenizer = _PRE_TOKENIZERS[name]
    merges = _listed_merges(fields, ids)
    with wrap_errors(fields.source):
        model = tokenizers.models.BPE(ids, merges, ignore_merges=pre_tokenizer.whole_words)
    encoder = tokenizers.Tokenizer(model)
    if pre_tokenizer.composes:
        encoder.normalizer = tokenizers.normalizers.NFC()
    steps = tokenizers.pre_tokenizers
    cuts = [
        steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns
    ]
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = steps.Sequence([*cuts, to_bytes])
    encoder.decoder = tokenizers.decoders.ByteLevel()
    return encoder, pre_tokenizer.adds_bos


def _listed_merges(fields: _TokenizerFields, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in fields.many("ggml.merges", str)]
    for left, right in merges:
        if left + right not in ids:  # The library may panic at that, and print a backtrace.
            raise fields.error("ggml.merges", f"gives {left + right!r:.60}, which is no token")
    return merges


def _sentencepiece_encoder(
    fields: _TokenizerFields, ids: dict[str, int], scores: dict[str, float], unknown: str | None
) -> tuple[Encoder, bool]:
    """Build SentencePiece's BPE. `scores` has the pieces that merging can give."""
    tokenizers = require("tokenizers")
    if max(map(len, scores), default=0) > _MAX_PIECE_CHARACTERS:
        raise fields.error("ggml.tokens", f"has a token of over {_MAX_PIECE_CHARACTERS} characters")
    with wrap_errors(fields.source):
        model = tokenizers.models.BPE(
            ids, _scored_merges(scores), unk_token=unknown, fuse_unk=True, byte_fallback=True
        )
    encoder = tokenizers.Tokenizer(model)
    has_prefix = fields.one("ggml.add_space_prefix", bool, True)
    # As in llama.cpp, the prefix also follows each special token, and adds to any space there.
    steps = tokenizers.normalizers
    prefix = [steps.Prepend(SPACE)] if has_prefix else []
    encoder.normalizer = steps.Sequence([*prefix, steps.Replace(" ", SPACE)])
    encoder.decoder = tokenizers.decoders.Metaspace(SPACE, "always" if has_prefix else "never")
    return encoder, True


def _scored_merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return the merges that make BPE act as SentencePiece does, in order of priority.

    SentencePiece joins whichever neighbours give the best piece, so any cut of a piece is a merge.
    Among equals, such as runs of spaces, it takes the leftmost, which has grown the longest.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _add_tokens(encoder: Encoder, tokens: _Vocabulary) -> None:
    """Add the tokens that are matched before any other. The special ones decode to nothing."""
    added_token = require("tokenizers").AddedToken
    special = tokens.of_type(_UNKNOWN, _CONTROL) | tokens.of_role("bos") | tokens.stop_tokens()
    encoder.add_tokens(
        [
            added_token(tokens.pieces[token], normalized=False, special=token in special)
            for token in sorted(special | tokens.of_type(_USER_DEFINED))
        ]
    )


def _template(fields: _TokenizerFields, tokens: _Vocabulary) -> ChatTemplate | None:
    program = fields.one("chat_template", str, "")
    special_tokens = {
        name: tokens.pieces[tokens.roles[role]]
        for role, name in _TEMPLATE_VARIABLES.items()
        if role in tokens.roles
    }
    return ChatTemplate(fields.source, program, special_tokens) if program else None
