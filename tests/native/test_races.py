"""The protocol under ThreadSanitizer: the real kernels, with ranks and thread groups as threads.

The program in `races/` makes random calls on 2 to 5 ranks, on both kinds of workspace, with random
stalls and step counters about to wrap. Mutants of `csrc/` show that it would notice a fault.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from support import tsan
from support.job import TESTS
from support.marks import slow_except
from support.mutations import Mutation, copy_sources

from allreduce.devices.layout import SOURCES

HARNESS = TESTS / "native/races"
SEED = int(os.environ.get("TEST_SEED", "1"))
TIMEOUT_SECONDS = 30
MUTANT_TIMEOUT_SECONDS = 2
SCENARIOS = ["healthy", "mismatch", "timeout", "departed", "aborted", "late", "straggler"]
RACE = "ThreadSanitizer: data race"
CHANGED = "a failed call changed an array"


class Mutant(NamedTuple):
    """A fault in the protocol, the run that must show it, and what that run then prints."""

    mutation: Mutation
    kernels: tuple[str, ...]  # No others are built.
    ordering: str = "gpu"
    symptom: str = RACE
    scenario: str = "healthy"


MUTANTS = {
    "relaxed release": Mutant(
        Mutation("platform/cpu.h", "value, __ATOMIC_RELEASE", "value, __ATOMIC_RELAXED"),
        ("twoshot_simple",),
        ordering="cpu",
    ),
    "flag stored as a word": Mutant(
        Mutation(
            "collectives/channel.h",
            "store_release(&head(peer)->flags",
            "store_word(&head(peer)->flags",
        ),
        ("twoshot_simple",),
    ),
    "flag loaded as a word": Mutant(
        Mutation("collectives/channel.h", "load_acquire(flag)", "load_word(flag)"),
        ("twoshot_simple",),
    ),
    "offers that are not acquired": Mutant(
        Mutation("collectives/offers.h", "wait_and_agree<true>", "wait_and_agree"),
        ("twoshot_simple",),
    ),
    "ring that does not acquire its headers": Mutant(
        Mutation("collectives/ring.h", "agree<true>()", "agree()"), ("ring", "twoshot_simple")
    ),
    "one bank of Simple slots": Mutant(
        Mutation("collectives/mailbox.h", "simple_slot(owner, step % 2,", "simple_slot(owner, 0,"),
        ("oneshot_simple",),
    ),
    # LL words are atomic, so it is no data race. Their reader waits for a stamp that is gone.
    "one bank of LL slots": Mutant(
        Mutation("collectives/channel.h", "bank * ranks() * slot_bytes", "0"),
        ("oneshot_ll",),
        symptom="a wait gave up",
    ),
    "overlapped two-shot that awaits no slices": Mutant(
        Mutation(
            "collectives/twoshot.h",
            "!sends || !mailbox.deliver()",
            "!sends || (channel.advance(), !channel.agree())",
        ),
        ("twoshot_simple",),
    ),
    "ring without its closing barrier": Mutant(
        Mutation("collectives/ring.h", "close() const { channel.barrier(); }", "close() const {}"),
        ("ring", "twoshot_simple"),
    ),
    "direct call without its closing barrier": Mutant(
        Mutation("collectives/offers.h", "channel.barrier();", "channel.advance();"),
        ("twoshot_simple",),
    ),
    "allgather that stores its own part before the ranks agree": Mutant(
        Mutation("collectives/oneshot.h", "kInterleavesSlices && round > 0", "true"),
        ("oneshot_ll",),
        symptom=CHANGED,
        scenario="mismatch",
    ),
    "allgather that goes on after a mismatch": Mutant(
        Mutation("collectives/oneshot.h", "if (!channel.healthy()) return;", ""),
        ("oneshot_ll",),
        symptom=CHANGED,
        scenario="mismatch",
    ),
    "reduce that overwrites a slot before the root has read it": Mutant(
        Mutation(
            "collectives/oneshot.h",
            "has read a slot.\n    if (Mailbox::kIsLL",
            "has read a slot.\n    if (false",
        ),
        ("oneshot_ll",),
        symptom="a wait gave up",
    ),
    "exchange that ends in the wrong bank": Mutant(
        Mutation("collectives/pairs.h", "slice_units) | 1;", "slice_units);"), ("exchange",)
    ),
    "exchange whose progress is a word": Mutant(
        Mutation("collectives/exchange.h", "store_release(flag(", "store_word(flag("), ("exchange",)
    ),
    "exchange that discards its target": Mutant(
        Mutation("collectives/exchange.h", "discard_slot(source.", "discard_slot(target."),
        ("exchange",),
        symptom="FAILED: ",
    ),
    "exchange that ignores the balances": Mutant(
        Mutation("collectives/channel.h", "!healthy_ || sum == 0", "true"),
        ("exchange",),
        symptom="FAILED: a ",  # A call did not fail, or changed an array before it did.
        scenario="mismatch",
    ),
    "late rank that is not turned away": Mutant(
        Mutation("collectives/offers.h", " | withdrawn_ranks(channel)", ""),
        ("twoshot_simple",),
        scenario="late",
    ),
    "failed rank that does not wait for a straggler": Mutant(
        Mutation("collectives/offers.h", "waited_ns > kLongestNs", "true"),
        ("twoshot_simple",),
        scenario="straggler",
    ),
    "single copy that waits for no receipt": Mutant(
        Mutation("collectives/single_copy.h", "!hear(peer, &Flag::receipt)", "0"),
        ("oneshot_simple",),
        ordering="cpu",
        symptom="the root left",
        scenario="steady_reader",
    ),
    "late reader that is not turned away": Mutant(
        Mutation("collectives/single_copy.h", "if (!still_lends()) return false;", ""),
        ("oneshot_simple",),
        ordering="cpu",
        symptom=CHANGED,
        scenario="late_reader",
    ),
    "slow reader that trusts what it read": Mutant(
        Mutation("collectives/single_copy.h", " || !still_lends()", ""),
        ("oneshot_simple",),
        ordering="cpu",
        symptom="a reader took the root's next array",
        scenario="slow_reader",
    ),
    "reader that shows no progress": Mutant(
        Mutation("collectives/single_copy.h", "*progress + 1", "*progress"),
        ("oneshot_simple",),
        ordering="cpu",
        symptom="gave up on a reader",
        scenario="steady_reader",
    ),
}
QUICK_MUTANT = "relaxed release"  # The others are built and run only with --slow.


def includes(sources):
    """The harness comes first, so that its `platform/platform.h` is the one found."""
    return [f"-I{HARNESS}", f"-I{sources}"]


@pytest.fixture(scope="module")
def builds(pytestconfig, tmp_path_factory):
    """The future program of "real" and of each mutant. They are built side by side."""
    folder = tmp_path_factory.mktemp("races")
    if reason := tsan.why_missing(folder):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    def build_main():
        return tsan.build(folder / "main.o", "-c", HARNESS / "main.cpp", *includes(SOURCES))

    def build_program(build_dir, *flags):
        variants = tsan.build(build_dir / "variants.o", "-c", HARNESS / "variants.cpp", *flags)
        return tsan.build(build_dir / "races", main.result(), variants)

    def build_mutant(build_dir, mutant):
        kernels = ",".join(f"Kernel::{kernel}" for kernel in mutant.kernels)
        sources = copy_sources(build_dir, mutant.mutation)
        return build_program(build_dir, f"-DKERNELS={kernels}", *includes(sources))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        main = pool.submit(build_main)
        programs = {"real": pool.submit(build_program, folder, *includes(SOURCES))}
        for name in MUTANTS if pytestconfig.getoption("--slow") else [QUICK_MUTANT]:
            build_dir = tmp_path_factory.mktemp("mutant")
            programs[name] = pool.submit(build_mutant, build_dir, MUTANTS[name])
    return programs


@pytest.mark.parametrize("ordering", slow_except(["cpu", "gpu"], "gpu"))
@pytest.mark.parametrize("scenario", slow_except(SCENARIOS, "healthy", "mismatch", "late"))
def test_the_protocol_has_no_race(builds, scenario, ordering):
    program = builds["real"].result()
    outcome = tsan.run_until_race(program, scenario, ordering, SEED, TIMEOUT_SECONDS)
    assert (outcome.returncode, outcome.stdout) == (0, "passed\n"), outcome.stderr


@pytest.mark.parametrize("scenario", ["late_reader", "slow_reader", "steady_reader"])
def test_a_single_copy_that_is_held_up_ends_as_it_should(builds, scenario):
    outcome = tsan.run_until_race(builds["real"].result(), scenario, "cpu", SEED, TIMEOUT_SECONDS)
    assert (outcome.returncode, outcome.stdout) == (0, "passed\n"), outcome.stderr


@pytest.mark.parametrize("name", slow_except(MUTANTS, QUICK_MUTANT))
def test_a_mutant_is_caught(builds, name):
    program, mutant = builds[name].result(), MUTANTS[name]
    outcome = tsan.run_until_race(
        program, mutant.scenario, mutant.ordering, SEED, MUTANT_TIMEOUT_SECONDS
    )
    assert mutant.symptom in outcome.stderr
