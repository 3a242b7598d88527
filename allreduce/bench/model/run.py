"""Times a decoder as `generate` uses it: the host waits for each token, and then gives it back."""

import time

import numpy as np

from allreduce.bench.context import BenchContext
from allreduce.bench.model.report import Case, Speed
from allreduce.models.decoder import Decoder

SWITCHES = ("graphs", "fuse", "dependent_launch")

# Of the logits' deviation. A wrong token lies about four of those below the best.
_TOLERANCE = 0.25


def list_cases(prefill: int, decode: int, depths: list[int], with_switches: bool) -> list[Case]:
    cases = [
        case
        for depth in depths
        for case in (Case("prefill", prefill, depth), Case("decode", decode, depth))
    ]
    cases += [Case("decode", decode, depths[0], switch) for switch in SWITCHES if with_switches]
    return [case for case in cases if case.tokens]


def measure(context: BenchContext, decoder: Decoder, case: Case, samples: int) -> Speed:
    """Collective."""
    decoder.compile(**({case.without: False} if case.without else {}))
    is_decoding = case.test == "decode"
    given = case.depth + (1 if is_decoding else case.tokens)
    prompt = np.random.default_rng(0).integers(decoder.config.vocabulary, size=given).tolist()
    logit, sequence = 0.0, prompt

    def timer() -> float:
        nonlocal logit, sequence
        sequence = list(prompt)
        del decoder.tokens[case.depth :]
        start = time.perf_counter()
        for _ in range(case.tokens if is_decoding else 1):
            (token,), (logit,) = decoder.candidates(sequence, 1)
            sequence.append(int(token))
        return (time.perf_counter() - start) * 1e6

    timer()  # It compiles, and fills the cache to the depth.
    (microseconds,) = context.race([timer], samples)
    wrong = not _agrees(decoder, sequence, logit, case.depth if is_decoding else len(sequence) - 2)
    speed = case.tokens / microseconds * 1e6
    return Speed(**vars(case), tokens_per_second=speed, wrong=any(context.gather(wrong)))


def _agrees(decoder: Decoder, sequence: list[int], logit: float, kept: int) -> bool:
    """Compute the last choice again by other kernels: at once what went singly, or the reverse."""
    *before, token = sequence
    del decoder.tokens[kept:]
    logits = decoder.logits(before[kept:])[-1]
    errors = abs(logits[token] - logit), logits.max() - logits[token]
    return all(error <= _TOLERANCE * logits.std() for error in errors)
