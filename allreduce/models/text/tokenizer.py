"""`Tokenizer`: turns text into a model's tokens, and tokens into a stream of text.

The `tokenizers` library encodes. Decoding is done here, by way of bytes, because the library's
`DecodeStream` cannot flush, and is quadratic in a run of tokens without text.
"""

import codecs
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, TypeAlias

from allreduce.errors import ModelError
from allreduce.models.extras import wrap_errors
from allreduce.models.text.chat import ChatTemplate

Encoder: TypeAlias = Any  # A `tokenizers.Tokenizer`. That package is optional.

SPACE = "▁"  # As SentencePiece writes it.
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible byte as its Latin-1 letter, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF_LETTER = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + number): bytes([byte]) for number, byte in enumerate(_INVISIBLE)
}

_PROBE = ["▁a", "Ġb"]  # Two pieces that each `Spelling` decodes differently.


class Tokenizer:
    """Turns text into a model's tokens, and back.

    `stop_tokens` are those with which the model ends its answer.
    """

    def __init__(
        self,
        source: str,
        encoder: Encoder,
        template: ChatTemplate | None,
        stop_tokens: Iterable[int],
        vocabulary: int,
    ) -> None:
        self._source = source
        self._encoder = encoder
        self._detokenizer = _Detokenizer(source, encoder)
        self._template = template
        self._vocabulary = vocabulary
        self.stop_tokens = frozenset(token for token in stop_tokens if 0 <= token < vocabulary)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a plain prompt, after a BOS token if the model expects one."""
        check_text(text, "the prompt")
        return self.tokenize(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Return the tokens of a conversation, up to where the model's answer starts."""
        # A template writes its own BOS token.
        return self.tokenize(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Return the text of a conversation, up to where the model's answer starts."""
        check_messages(messages)
        if self._template is None:
            raise ModelError(f"{self._source}: there is no chat template; give a plain prompt")
        return self._template.render(messages)

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of the tokens, without the special ones."""
        return "".join(self.stream(tokens))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yield text as soon as the tokens complete it. `after` is the prompt that they follow."""
        return self._detokenizer.stream(tokens, after)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the tokens of a text that has been checked already."""
        with wrap_errors(self._source):
            tokens: list[int] = self._encoder.encode(
                text, add_special_tokens=add_special_tokens
            ).ids
        if (largest := max(tokens, default=0)) >= self._vocabulary:
            raise ModelError(
                f"{self._source}: the text has token {largest} "
                f"({self._encoder.id_to_token(largest)!r}), "
                f"but the model has only {self._vocabulary} tokens"
            )
        return tokens


def check_text(text: object, what: str) -> None:
    """Raise unless a value is a string of valid Unicode. `what` names it in the message."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!r}, as comes of bytes that are not UTF-8"
        ) from None


def check_messages(messages: object) -> None:
    """Raise unless a value is a list of dicts of strings, each with a "role" and a "content"."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty: a chat needs at least one")
    for number, message in enumerate(messages):
        what = f"messages[{number}]"
        if not isinstance(message, Mapping):
            raise TypeError(f"{what} must be a dict, not {type(message).__name__}")
        for key in ("role", "content"):
            if key not in message:
                raise ValueError(f"{what} has no {key!r}")
        for key, value in message.items():
            check_text(key, f"a key of {what}")
            check_text(value, f"{what}[{key!r}]")


class Spelling(Enum):
    """How a vocabulary writes its pieces. Each value is what its decoder makes of `_PROBE`."""

    BYTE_LEVEL = "▁a b"
    SENTENCEPIECE = " aĠb"
    SENTENCEPIECE_PREFIXED = "aĠb"  # Encoding puts a space before the text.


def spelling_of(source: str, encoder: Encoder) -> Spelling:
    """Return a tokenizer's spelling, found by a trial: tokenizer.json can put it in many ways."""
    try:
        return Spelling(encoder.decoder and encoder.decoder.decode(_PROBE))
    except ValueError:
        raise ModelError(
            f"{source}: only byte-level and SentencePiece tokenizers are supported, "
            "and this one's decoder is neither"
        ) from None


class _Detokenizer:
    """Decodes tokens one at a time, and holds back the bytes of an unfinished character."""

    def __init__(self, source: str, encoder: Encoder) -> None:
        self._encoder = encoder
        self._spelling = spelling_of(source, encoder)
        self._added = encoder.get_added_tokens_decoder()

    def stream(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # An unfinished character has three bytes at most, so no earlier token matters.
        last = list(itertools.islice(filter(None, map(self._bytes_of, reversed(after))), 3))
        utf8.decode(b"".join(reversed(last)))
        has_prefix = self._spelling is Spelling.SENTENCEPIECE_PREFIXED and not last
        for data in filter(None, map(self._bytes_of, tokens)):
            if text := utf8.decode(data.removeprefix(b" ") if has_prefix else data):
                yield text
            has_prefix = False
        if rest := utf8.decode(b"", final=True):
            yield rest

    def _bytes_of(self, token: int) -> bytes:
        token = operator.index(token)
        if not 0 <= token < 2**32:
            raise ValueError(f"{token} is not a token")
        added = self._added.get(token)
        piece: str | None = added.content if added else self._encoder.id_to_token(token)
        if piece is None or (added and added.special):  # A padded vocabulary has no such piece.
            return b""
        if self._spelling is not Spelling.BYTE_LEVEL:
            byte = _BYTE_PIECE.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()
        if added:
            return piece.encode()
        return b"".join([_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in piece])
