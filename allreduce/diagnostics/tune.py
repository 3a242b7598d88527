"""The tuner: times every algorithm that `auto` could take, and saves where each is the quickest."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

from allreduce.backends.select import Band
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.ranks import NO_MPI_NOTE, Ranks
from allreduce.bench.report import SPREAD_NOTE, Column, Show, TextTable
from allreduce.comm import tuning
from allreduce.comm.racer import Effort, Racer
from allreduce.comm.rankings import Race, find_bands
from allreduce.comm.samples import SAMPLES
from allreduce.comm.tuning import TUNED_DTYPES, TuningFileError, name_of
from allreduce.errors import SetupError

_EFFORT = Effort(SAMPLES, round_us=20_000)
_NOT_IN_ONE_PROCESS = "`auto` does not take it for a LocalPipeline"


def run_tuner(ranks: Ranks, device: str, transport: str, sizes: Sequence[int]) -> None:
    """Tune a device's transport; with "auto", the GPU's and then the CPU's. Collective."""
    os.environ["ALLREDUCE_CALIBRATE"] = "0"  # Its table is about to be replaced.
    on_gpu = _run(_tune, ranks, device, transport, sizes)
    if on_gpu and device != "gpu":
        _run(_tune, ranks, "cpu", "auto", sizes)


def check_auto(ranks: Ranks, device: str, transport: str, sizes: Sequence[int]) -> None:
    """Show how far `auto` is behind the quickest algorithm, and save nothing. Collective."""
    # A calibration times powers of two, and `auto` must be right between those too.
    between = (size * 11 // 8 // 4 * 4 for size in sizes[:-1])
    _run(_check, ranks, device, transport, sorted({*sizes, *between}))


def tuning_file_problem() -> str | None:
    """Return why the tuning file cannot be written, if it cannot."""
    try:
        tuning.require_writable(tuning.tuning_path())
    except TuningFileError as error:
        return str(error)
    return None


def open_racer(context: BenchContext, max_size: int, effort: Effort) -> tuple[Racer, str | None]:
    """Return a racer of a pipeline's algorithms, and why NCCL is not among them. Collective."""
    if 0 < len(context.topology.ranks_without_gpu) < context.size:
        raise SetupError("only some ranks have a GPU; --device cpu times CPU arrays alone")
    problem = None
    if context.on_gpu and context.is_local:
        problem = _NOT_IN_ONE_PROCESS
    elif context.on_gpu and (problem := context.connect_nccl()):
        context.first.planner.give_up_nccl(SetupError(problem))
    return Racer(context.pipe, max_size, effort), problem


def _run(
    work: Callable[[BenchContext, Sequence[int], Show], None],
    ranks: Ranks,
    device: str,
    transport: str,
    sizes: Sequence[int],
) -> bool:
    """Do some work on a new pipeline, and return whether that was on GPUs."""
    if ranks.lacks_mpi:
        print(f"# {NO_MPI_NOTE}")
    with ranks.open_context(
        device, path="auto", transport=transport, reproducible=False
    ) as context:
        work(context, sizes, functools.partial(print, flush=True) if context.leads else _drop)
    return context.on_gpu


def _drop(text: str) -> None:
    """Show nothing: rank 0 speaks for the job."""


def _tune(context: BenchContext, sizes: Sequence[int], show: Show) -> None:
    _raise_on_all(context, tuning_file_problem() if context.leads else None)
    racer, text = _begin(context, sizes, show)
    for dtype, size, race in itertools.chain(racer.measure(sizes), racer.refine()):
        show(text.line((size, dtype, *_cells(racer, race))))
    table = {dtype: find_bands(racer.races(dtype)) for dtype in TUNED_DTYPES}
    for dtype, bands in table.items():
        show(f"# {dtype}: {_describe_winners(bands)}")
    _raise_on_all(context, _save(context, racer.transport, table, show) if context.leads else None)


def _check(context: BenchContext, sizes: Sequence[int], show: Show) -> None:
    racer, text = _begin(context, sizes, show, Column("auto", 13), Column("behind", 8))
    lags = []
    for dtype, size, race in racer.measure(sizes):
        chosen = racer.chosen(dtype, size)
        lags.append((lag := race.lag(chosen) - 1, size, dtype))
        show(text.line((size, dtype, *_cells(racer, race), name_of(chosen), f"{lag:.1%}")))
    source = "its table" if racer.has_table else "the built-in rule"
    worst, size, dtype = max(lags)
    show(
        f"# by {source}, `auto` is {sum(lag for lag, _, _ in lags) / len(lags):.1%} behind the "
        f"quickest on average, and {worst:.1%} at worst, at {size} B of {dtype}"
    )


def _begin(
    context: BenchContext, sizes: Sequence[int], show: Show, *more: Column
) -> tuple[Racer, TextTable]:
    racer, nccl_problem = open_racer(context, max(sizes), _EFFORT)
    columns = (Column(name_of(algorithm), 16) for algorithm in racer.algorithms)
    text = TextTable(Column("size (B)", 12), Column("type", 11), *columns, *more)
    heading = text.heading(
        f"allreduce tune: {context.size} ranks on {describe_hardware(context)}",
        f"transport {racer.transport}, eager calls, microseconds a call",
        nccl_problem and f"nccl is skipped: {nccl_problem}",
        SPREAD_NOTE,
    )
    show(heading)
    return racer, text


def _save(context: BenchContext, transport: str, table: tuning.Table, show: Show) -> str | None:
    """Save the table, or return why that failed."""
    path, key = tuning.tuning_path(), tuning.key_for(context.first, transport)
    try:
        if backup := tuning.save_entry(path, key, table):
            show(f"# the damaged file is now {backup}")
    except TuningFileError as error:
        return str(error)
    show(f"# saved in {path}")
    return None


def _raise_on_all(context: BenchContext, problem_of_rank_0: str | None) -> None:
    if problem := context.gather(problem_of_rank_0)[0]:
        raise SetupError(problem)


def _cells(racer: Racer, race: Race) -> Iterator[str]:
    for timing in map(race.times.get, racer.algorithms):
        yield f"{timing.median:.2f}±{timing.spread:.1%}" if timing else "-"


def _describe_winners(bands: Sequence[Band]) -> str:
    return ", ".join(
        f"{name_of(best[0]) if best else 'the built-in rule'} from {next(run).from_bytes} B"
        for best, run in itertools.groupby(bands, lambda band: band.ranking[:1])
    )
