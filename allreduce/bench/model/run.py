"""Times a decoder as `generate` uses it: the host waits for each token, and then gives it back."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.model.shapes import SHAPES, random_checkpoint
from allreduce.bench.report import BenchReport, Column, TextTable, check_cell
from allreduce.models.all_or_none import all_or_none, on_first_rank
from allreduce.models.checkpoint import Checkpoint, Progress
from allreduce.models.decoder import Decoder
from allreduce.models.files import open_checkpoint, write_gguf
from allreduce.models.loading import LoadOptions, default_context, load_decoder
from allreduce.ops.op import OP_FLOATS
from allreduce.pipeline import Pipeline

# Opens a progress bar for an activity, such as "loading".
OpenProgress = Callable[[str], contextlib.AbstractContextManager[Progress]]

SWITCHES = ("graphs", "fuse", "dependent_launch")

# Of the logits' deviation. A wrong token lies about four of those below the best.
_TOLERANCE = 0.25

_COLUMNS = (
    Column("test", 8),
    Column("tokens", 6),
    Column("depth", 6),
    Column("switch", 22),
    Column("speed", 10, "tokens/s", decimals=1),
    Column("time", 9, "us", decimals=1),
    Column("check", 5),
)
_BASELINE_COLUMNS = (Column("llama.cpp", 10, "tokens/s", decimals=1), Column("ratio", 6))


@dataclass(frozen=True)
class ModelCase:
    """Some tokens that are read at once, or written singly."""

    test: str  # "prefill" or "decode"
    tokens: int
    depth: int  # The tokens that the cache holds before.
    without: str | None = None  # A switch of `ops.compile` that is off.


@dataclass(frozen=True)
class ModelRow(ModelCase):
    """A case with its result."""

    tokens_per_second: float = 0
    wrong: bool = False
    baseline_tokens_per_second: float | None = field(
        default=None, metadata={"key": "peer_tokens_per_second"}
    )

    def cells(self) -> Sequence[object]:
        case = self.test, self.tokens, self.depth, f"{self.without}=False" if self.without else "-"
        speed, theirs = self.tokens_per_second, self.baseline_tokens_per_second
        baseline = () if theirs is None else (theirs, speed / theirs)
        return *case, speed, 1e6 / speed, check_cell(self.wrong), *baseline


@dataclass(frozen=True)
class ModelBench:
    """What the benchmark is to load and time."""

    model: str  # A key of `SHAPES`, or a model as for `allreduce.models.load`.
    quant: str | None
    dtype: str | None
    gguf_to_write: Path | None  # The random weights go to this file, which is then timed.
    cases: list[ModelCase]
    samples: int

    def open_checkpoint(self) -> Checkpoint:
        if self.model in SHAPES:
            return random_checkpoint(self.model, self.quant or self.dtype or "float16")
        return open_checkpoint(self.model)


def list_cases(
    prefill: int, decode: int, depths: list[int], with_switches: bool
) -> list[ModelCase]:
    cases = [
        case
        for depth in depths
        for case in (ModelCase("prefill", prefill, depth), ModelCase("decode", decode, depth))
    ]
    cases += [
        ModelCase("decode", decode, depths[0], switch) for switch in SWITCHES if with_switches
    ]
    return [case for case in cases if case.tokens]


def measure_model(
    context: BenchContext, bench: ModelBench, open_progress: OpenProgress
) -> BenchReport[ModelRow]:
    """Load the model, and time and verify each case. Collective."""
    pipe = context.pipe
    assert isinstance(pipe, Pipeline)
    checkpoint = all_or_none(pipe, bench.open_checkpoint)
    if file := bench.gguf_to_write:
        with open_progress("writing") as progress:
            on_first_rank(pipe, lambda: write_gguf(checkpoint, file, progress))
        checkpoint = all_or_none(pipe, lambda: open_checkpoint(file))
    tokens = max(default_context(checkpoint), *(case.depth + case.tokens for case in bench.cases))
    loading = LoadOptions.of(checkpoint, context.on_gpu, bench.quant, bench.dtype, tokens)
    with open_progress("loading") as progress:
        decoder = load_decoder(checkpoint, pipe, loading, progress)
    rows = [measure_case(context, decoder, case, bench.samples) for case in bench.cases]
    stored = {tensor.dtype for tensor in checkpoint.tensors.values() if tensor.shape[0] > 1}
    loaded = {loading.quant or (loading.dtype if each in OP_FLOATS else each) for each in stored}
    return BenchReport(
        "model",
        context.size,
        describe_hardware(context),
        f"{context.describe_path()}; a context of {tokens}; greedy; the median of {bench.samples}",
        baseline=None,
        details={
            "model": checkpoint.name,
            "weights": ", ".join(sorted(loaded)),
            "dtype": loading.dtype,
        },
        rows=rows,
    )


def model_table(report: BenchReport[ModelRow]) -> str:
    table = TextTable(*_COLUMNS, *(_BASELINE_COLUMNS if report.baseline else ()))
    ranks = f"{report.ranks} rank{'s' * (report.ranks > 1)}"
    heading = table.heading(
        f"allreduce bench --model with {ranks} on {report.hardware}",
        "{model}: weights in {weights}, activations and cache in {dtype}".format(**report.details),
        report.method,
        report.baseline and f"ratio: our speed over that of {report.baseline}",
    )
    lines = (table.line(row.cells()) for row in report.rows)
    return "\n".join((heading, *lines, report.verdict("cases")))


def measure_case(
    context: BenchContext, decoder: Decoder, case: ModelCase, samples: int
) -> ModelRow:
    """Time one case, and verify its last token. Collective."""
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
    return ModelRow(**vars(case), tokens_per_second=speed, wrong=any(context.gather(wrong)))


def _agrees(decoder: Decoder, sequence: list[int], logit: float, kept: int) -> bool:
    """Compute the last choice again by other kernels: at once what went singly, or the reverse."""
    *before, token = sequence
    del decoder.tokens[kept:]
    logits = decoder.logits(before[kept:])[-1]
    errors = abs(logits[token] - logit), logits.max() - logits[token]
    return all(error <= _TOLERANCE * logits.std() for error in errors)
