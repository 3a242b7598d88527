"""The two kinds of BPE in GGUF files, built from the parts of the `tokenizers` library.

Each builder returns an encoder, and whether its kind starts a prompt with BOS.
"""

from typing import Any

from allreduce.models.extras import require
from allreduce.models.text.complaints import blaming
from allreduce.models.text.decoding import SPACE
from allreduce.models.text.gguf_fields import Fields
from allreduce.models.text.pre_tokenizers import PRE_TOKENIZERS

_LONGEST_PIECE = 512  # SentencePiece's own limit.


def byte_level(fields: Fields, ids: dict[str, int]) -> tuple[Any, bool]:
    tokenizers = require("tokenizers")
    name = fields.one("ggml.pre", str, "") or "default"
    if name not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise fields.error("ggml.pre", f"is {name!r:.60}; only these are supported: {known}")
    way = PRE_TOKENIZERS[name]
    merges = _listed_merges(fields, ids)
    with blaming(fields.source):
        model = tokenizers.models.BPE(ids, merges, ignore_merges=way.whole_words)
    encoder = tokenizers.Tokenizer(model)
    if way.composes:
        encoder.normalizer = tokenizers.normalizers.NFC()
    steps = tokenizers.pre_tokenizers
    cuts = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in way.patterns]
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = steps.Sequence([*cuts, to_bytes])
    encoder.decoder = tokenizers.decoders.ByteLevel()
    return encoder, way.adds_bos


def _listed_merges(fields: Fields, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in fields.many("ggml.merges", str)]
    for left, right in merges:
        if left + right not in ids:  # The library may panic at that, and print a backtrace.
            raise fields.error("ggml.merges", f"gives {left + right!r:.60}, which is no token")
    return merges


def sentencepiece(
    fields: Fields, ids: dict[str, int], scores: dict[str, float], unknown: str | None
) -> tuple[Any, bool]:
    """`scores` has the pieces that merging can give."""
    tokenizers = require("tokenizers")
    if max(map(len, scores), default=0) > _LONGEST_PIECE:
        raise fields.error("ggml.tokens", f"has a token of over {_LONGEST_PIECE} characters")
    with blaming(fields.source):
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
    """SentencePiece joins whichever neighbours give the best piece, so any cut of one is a merge.

    Among equals, such as runs of spaces, it takes the leftmost, which has grown the longest.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
