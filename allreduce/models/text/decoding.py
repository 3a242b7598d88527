"""From tokens to text, by way of bytes.

The library's own DecodeStream cannot flush, and is quadratic in a run of tokens without text.
"""

import codecs
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

from allreduce.errors import ModelError

SPACE = "▁"  # As SentencePiece writes it.
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible byte as its Latin-1 letter, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF_LETTER = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + number): bytes([byte]) for number, byte in enumerate(_INVISIBLE)
}


class Spelling(Enum):
    """How a vocabulary writes its pieces. Each value is what its decoder makes of `_PROBE`."""

    BYTE_LEVEL = "▁a b"
    SENTENCEPIECE = " aĠb"
    SENTENCEPIECE_PREFIXED = "aĠb"  # Encoding puts a space before the text.


_PROBE = ["▁a", "Ġb"]


def spelling_of(source: str, encoder: Any) -> Spelling:
    """Ask the decoder: tokenizer.json has many ways to describe the same one."""
    try:
        return Spelling(encoder.decoder and encoder.decoder.decode(_PROBE))
    except ValueError:
        raise ModelError(
            f"{source}: only byte-level and SentencePiece tokenizers are supported, "
            "and this one's decoder is neither"
        ) from None


class Detokenizer:
    def __init__(self, source: str, encoder: Any) -> None:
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
