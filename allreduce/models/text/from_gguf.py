"""The tokenizer in a GGUF file's metadata. What a file leaves out has llama.cpp's default."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.extras import require
from allreduce.models.text import gguf_encoders
from allreduce.models.text.chat import ChatTemplate
from allreduce.models.text.gguf_fields import Fields
from allreduce.models.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # The types of tokens.
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")
_DEFAULT_ROLES = {"gpt2": {}, "llama": {"unknown": 0, "bos": 1, "eos": 2}}
_IN_TEMPLATES = {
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


@dataclass(frozen=True)
class _Vocabulary:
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
    fields = Fields(name, metadata)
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


def _read_vocabulary(fields: Fields, default_roles: Mapping[str, int]) -> _Vocabulary:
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


def _encoder(fields: Fields, model: str, tokens: _Vocabulary) -> tuple[Any, bool]:
    # Tokens that only pad the vocabulary are left out, and so have no text.
    padding = tokens.of_type(_UNUSED) - tokens.of_role(*_ROLES)
    ids = {piece: token for token, piece in enumerate(tokens.pieces) if token not in padding}
    if len(ids) + len(padding) != len(tokens.pieces):
        raise fields.error("ggml.tokens", "has a token twice")
    if model == "gpt2":
        return gguf_encoders.byte_level(fields, ids)
    listed = fields.many("ggml.scores", float, int, count=len(tokens.pieces))
    scores = {tokens.pieces[token]: listed[token] for token in sorted(tokens.of_type(_NORMAL))}
    unknown = tokens.pieces[tokens.roles["unknown"]] if "unknown" in tokens.roles else None
    return gguf_encoders.sentencepiece(fields, ids, scores, unknown)


def _add_tokens(encoder: Any, tokens: _Vocabulary) -> None:
    """These are found in a text before anything else. The special ones decode to nothing."""
    added_token = require("tokenizers").AddedToken
    special = tokens.of_type(_UNKNOWN, _CONTROL) | tokens.of_role("bos") | tokens.stop_tokens()
    encoder.add_tokens(
        [
            added_token(tokens.pieces[token], normalized=False, special=token in special)
            for token in sorted(special | tokens.of_type(_USER_DEFINED))
        ]
    )


def _template(fields: Fields, tokens: _Vocabulary) -> ChatTemplate | None:
    program = fields.one("chat_template", str, "")
    special_tokens = {
        name: tokens.pieces[tokens.roles[role]]
        for role, name in _IN_TEMPLATES.items()
        if role in tokens.roles
    }
    return ChatTemplate(fields.source, program, special_tokens) if program else None
