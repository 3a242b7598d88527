"""Measures a machine for which `auto` has no table, when the first pipeline is created on it.

The calls are made on a *scratch pipeline* of the same ranks. So the program's own keeps no trace of
them in its counters, logs or memory, and no failure of theirs can break it.
"""

import contextlib
import dataclasses
import gc
import itertools
import logging
import sys
from collections.abc import Callable
from typing import NamedTuple

from allreduce.backends.nccl_link import NcclSetupError
from allreduce.comm import tuning
from allreduce.comm.communicator import Communicator
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.options import Options
from allreduce.comm.racer import Effort, Racer, among_processes
from allreduce.comm.rankings import find_bands
from allreduce.comm.split import inherited_options
from allreduce.comm.tuning import TUNED_DTYPES, Key, Table, TuningFileError
from allreduce.errors import AllreduceError, SetupError, in_one_line

logger = logging.getLogger("allreduce")

# It leaves a second of the five that are promised for the last call, and for saving.
EFFORT = Effort(samples=5, round_us=5000, seconds=4.0)
_FIRST_BYTES = 1 << 10
_LAST_GPU_BYTES, _LAST_CPU_BYTES = 256 << 20, 64 << 20

OpenScratch = Callable[[Options], PipelineBase]  # Collective.


class _Problem(NamedTuple):
    """Why one rank's measuring ended."""

    may_be_a_peers: bool
    text: str


def calibrate(pipe: PipelineBase, transport: str, open_scratch: OpenScratch) -> None:
    """Collective. Give a new pipeline a table for a transport. If this raises, that has left."""
    comm = Communicator.of(pipe)
    processes = among_processes(comm)
    with contextlib.ExitStack() as on_error:
        on_error.enter_context(pipe)
        try:
            own_key = tuning.key_for(comm, transport) if comm.rank == 0 else None
            key = Key(*processes.gather(own_key)[0])
            table = _measure_or_warn(pipe, transport, open_scratch)
        except AllreduceError as error:  # A rank was lost.
            raise SetupError(f"set-up failed: {error}", error.ranks) from error
        except BaseException as error:  # An interrupt, after which peers would wait.
            comm.monitor.fail_with(error)
            raise
        if table is None:
            table = dict.fromkeys(TUNED_DTYPES, ())  # So that this process does not try again.
            gc.collect()  # The error's traceback is a cycle, which holds the scratch memory.
        elif comm.rank == 0:
            _save(key, table)
        tuning.remember(key, table)
        added = {(transport, dtype): bands for dtype, bands in table.items()}
        for rank in Communicator.all_of(pipe):
            rank.planner.retune({**rank.planner.tuning, **added})
        on_error.pop_all()


def _measure_or_warn(pipe: PipelineBase, transport: str, open_scratch: OpenScratch) -> Table | None:
    comm = Communicator.of(pipe)
    processes = among_processes(comm)
    # It is no warning, and yet the user should see why the start takes longer.
    if comm.rank == 0 and logger.isEnabledFor(logging.WARNING):
        print(
            f"allreduce: measuring these {comm.size} ranks once, to choose the quickest paths "
            "(ALLREDUCE_CALIBRATE=0 turns this off)",
            file=sys.stderr,
            flush=True,
        )
    table, problem = None, None
    try:
        options = dataclasses.replace(
            inherited_options(comm), check=True, is_scratch=True, generation=None
        )
        with open_scratch(options) as scratch:
            table = _measure_or_fail(scratch, transport)
    except NcclSetupError as error:
        comm.planner.give_up_nccl(error)  # That warns. Or else the first call would, once more.
    except AllreduceError as error:
        problem = _Problem(True, in_one_line(error).removeprefix("set-up failed; "))
    except Exception as error:
        problem = _Problem(False, f"rank {comm.rank} raised {error!r}")
    if problems := [_Problem(*each) for each in processes.gather(problem) if each]:
        if comm.rank == 0:
            cause = min(problems, key=lambda each: each.may_be_a_peers).text
            logger.warning("calibration failed, so `auto` keeps its built-in rule: %s", cause)
        return None
    return table


def _measure_or_fail(scratch: PipelineBase, transport: str) -> Table:
    try:
        return _measure(scratch, transport)
    except NcclSetupError:  # All ranks have it, and must each see it as that.
        raise
    except BaseException as error:  # Perhaps only this rank has it, and peers would wait.
        Communicator.of(scratch).monitor.fail_with(error)
        raise


def _measure(scratch: PipelineBase, transport: str) -> Table:
    on_cpu = Communicator.of(scratch).topology.ranks_without_gpu
    last = _LAST_CPU_BYTES if on_cpu else _LAST_GPU_BYTES
    sizes = [_FIRST_BYTES << shift for shift in range((last // _FIRST_BYTES).bit_length())]
    racer = Racer(scratch, last, EFFORT)
    if racer.transport != transport:
        raise SetupError(f"the {transport} transport could not be opened a second time")
    # The most telling come first, since the time may run out.
    stages = (
        racer.measure(sizes[::2]),
        racer.refine(closeness=1.5),
        racer.measure(sizes[1::2]),
        racer.refine(),
    )
    for dtype, size, race in itertools.chain(*stages):
        times = {tuning.name_of(each): round(time, 1) for each, (time, _) in race.times.items()}
        logger.debug("calibration: %d B of %s take, in us: %s", size, dtype, times)
    if not all(map(racer.races, TUNED_DTYPES)):  # Saving that would keep later jobs from trying.
        raise SetupError(f"the first size could not be timed within {EFFORT.seconds:g} s")
    return {dtype: find_bands(racer.races(dtype), may_extend=True) for dtype in TUNED_DTYPES}


def _save(key: Key, table: Table) -> None:
    try:
        # Another job may have been quicker, or have been the tuner, which knows better.
        if backup := tuning.save_entry(tuning.tuning_path(), key, table, replaces=False):
            logger.warning("the damaged tuning file is now %s", backup)
    except TuningFileError as error:
        logger.warning("the calibration will be repeated by the next job: %s", error)
