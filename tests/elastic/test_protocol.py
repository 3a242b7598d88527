"""Explores every interleaving of the commits and regroupings of a small job.

The members are a model of `ElasticRank` and `Membership`, one shared access a step. The rosters are
made by the package's own `next_roster`. A *fault* is a death, or a deadline that passes at any
moment: so a rank may also be dropped while it runs on.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from allreduce.elastic.roster import Member, Roster, first_roster, next_roster

ENDS = ("finished", "dead", "dropped", "turned away")
SPOILT = ("spoilt",)


class Rank(NamedTuple):
    phase: str
    roster: Roster | None = None
    passed: int = 0
    # What each commit has told the program: True, or the new members. It stands for the state too.
    answers: tuple = ()
    owed: object = None  # The answer for the vote that it has cast.
    proposal: tuple | None = None


class World(NamedTuple):
    ranks: tuple[Rank, ...]  # By id.
    rosters: tuple[Roster, ...]
    faults_left: int
    votes: frozenset = frozenset()  # Generation, number, id, and whether it is a yes.
    reports: frozenset = frozenset()  # Generation, id, and the votes passed.
    dropped: frozenset = frozenset()


class Rules(NamedTuple):
    """The protocol, with the places where a test plants a fault."""

    steps: int
    decide: Callable = next_roster
    catches_up: bool = True
    first_proposal_holds: bool = True
    opens_with_a_vote: bool = True


def answered(rank, rules):
    answers = (*rank.answers, rank.owed)
    phase = "finished" if answers.count(True) == rules.steps else "works"
    return rank._replace(phase=phase, passed=rank.passed + 1, answers=answers, owed=None)


def moves_of(world, own, rules):
    """Yield each world that one step of a rank can lead to."""
    rank = world.ranks[own]

    def becoming(changed, is_fault=False, **shared):
        ranks = (*world.ranks[:own], changed, *world.ranks[own + 1 :])
        return world._replace(ranks=ranks, faults_left=world.faults_left - is_fault, **shared)

    if rank.phase in ENDS:
        return
    if world.faults_left and rank.phase != "starts":
        yield becoming(Rank("dead"), is_fault=True)
    if rank.phase in ("starts", "joins"):
        yield from map(becoming, joining(world, own))
        return
    generation, ids = rank.roster.generation, rank.roster.ids
    gone = {each for each, other in enumerate(world.ranks) if other.phase in ("dead", "finished")}
    reported = {each: passed for at, each, passed in world.reports if at == generation}
    if rank.phase in ("opens", "works", "has voted"):
        votes = {vote[2]: vote[3] for vote in world.votes if vote[:2] == (generation, rank.passed)}
        for changed, is_yes in voting(world, own, votes, rules):
            cast = set() if is_yes is None else {(generation, rank.passed, own, is_yes)}
            yield becoming(changed, votes=world.votes | cast)
        has_cause = reported or gone.intersection(ids) or False in votes.values()
        if has_cause or world.faults_left:
            reports = world.reports | {(generation, own, rank.passed)}
            yield becoming(rank._replace(phase="calls roll"), not has_cause, reports=reports)
    elif rank.phase == "proposes":
        roster, unheard = rank.proposal
        rosters, dropped = (*world.rosters[: generation + 1], roster), world.dropped | unheard
        if world.rosters[generation + 1 :] and rules.first_proposal_holds:
            rosters, dropped = world.rosters, world.dropped
        yield becoming(adopting(rank, own, rosters, rules), rosters=rosters, dropped=dropped)
    elif world.rosters[generation + 1 :]:
        yield becoming(adopting(rank, own, world.rosters, rules))
    else:
        left = {each: world.ranks[each].passed for each in gone.intersection(ids)}
        unheard = frozenset(ids).difference(reported, gone)
        if world.faults_left or not unheard:
            joiners = list(map(Member, joiners_of(world, rank.roster)))
            roster = rules.decide(rank.roster, reported | left, gone, joiners)
            proposer = rank._replace(phase="proposes", proposal=(roster, unheard))
            yield becoming(proposer, is_fault=bool(unheard))


def joiners_of(world, roster):
    later = range(roster.next_id, len(world.ranks))
    return [each for each in later if world.ranks[each].phase != "starts"]


def joining(world, own):
    if world.ranks[own].phase == "starts":
        yield Rank("joins")
    elif roster := next((each for each in world.rosters if own in each.ids), None):
        yield Rank("opens", roster, roster.passed, SPOILT)
    elif all(world.ranks[each].phase in ENDS for each in world.rosters[-1].ids):
        yield Rank("turned away")


def voting(world, own, votes, rules):
    """Yield what a rank becomes by casting a vote, with that, or by seeing it pass."""
    rank = world.ranks[own]
    ids, has_voted = rank.roster.ids, rank._replace(phase="has voted")
    if rank.phase == "works":
        yield has_voted._replace(owed=True), True
        if joiners_of(world, rank.roster):  # It may or may not have noticed.
            yield has_voted, False
    elif rank.phase == "opens":
        root = world.ranks[ids[0]]
        if own in rank.roster.newcomers:
            if root.roster != rank.roster or root.phase not in ("opens", "has voted"):
                return
            has_voted = has_voted._replace(answers=root.answers)
        has_voted = has_voted._replace(owed=tuple(ids))
        yield has_voted if rules.opens_with_a_vote else answered(has_voted, rules), True
    elif all(map(votes.get, ids)):
        yield answered(rank, rules), None


def adopting(rank, own, rosters, rules):
    roster = rosters[rank.roster.generation + 1]
    if own not in roster.ids:
        return Rank("dropped")
    if rank.passed < roster.passed and rules.catches_up:
        rank = answered(rank, rules)
    phase = "finished" if rank.phase == "finished" else "opens"
    return Rank(phase, roster, roster.passed, SPOILT if own in roster.newcomers else rank.answers)


def explore(founders, joiners, faults, rules):
    """Check every end that the job can come to, and return the number of states."""
    roster = first_roster(list(map(Member, range(founders))), founders)
    ranks = (Rank("opens", roster),) * founders + (Rank("starts"),) * joiners
    seen = {start := World(ranks, (roster,), faults)}
    pending, can_end = [start], False
    while pending:
        world = pending.pop()
        moves = [each for own in range(len(ranks)) for each in moves_of(world, own, rules)]
        if all(each.faults_left < world.faults_left for each in moves):
            require_sound_end(world)
            can_end = True
        pending += (fresh := set(moves) - seen)
        seen |= fresh
    assert can_end
    return len(seen)


def require_sound_end(world):
    assert all(rank.phase in ENDS for rank in world.ranks), "it hangs"
    survivors = [
        rank
        for own, rank in enumerate(world.ranks)
        if rank.phase == "finished" and own not in world.dropped
    ]
    assert len({rank.answers for rank in survivors}) <= 1, "survivors differ"
    for rank in survivors:
        assert all(each is True or isinstance(each, tuple) for each in rank.answers), "bad state"


@pytest.mark.parametrize(
    ("founders", "joiners", "steps", "faults"),
    [
        (3, 0, 2, 1),
        pytest.param(2, 1, 2, 1, marks=pytest.mark.slow),
        pytest.param(3, 0, 2, 2, marks=pytest.mark.huge),
        pytest.param(2, 1, 1, 2, marks=pytest.mark.huge),
    ],
)
def test_survivors_agree_and_nobody_hangs(founders, joiners, steps, faults):
    print(explore(founders, joiners, faults, Rules(steps)), "states")


def trusting_the_slowest(old, passed, gone, joiners):
    return next_roster(old, dict.fromkeys(passed, min(passed.values())), gone, joiners)


def forgetting_newcomers(old, passed, gone, joiners):
    return next_roster(old._replace(newcomers=()), passed, gone, joiners)


@pytest.mark.parametrize(
    ("planted", "job"),
    [
        ({"catches_up": False}, (2, 0, 1)),
        ({"decide": trusting_the_slowest}, (2, 0, 1)),
        ({"first_proposal_holds": False}, (2, 0, 3)),
        ({"opens_with_a_vote": False}, (3, 0, 1)),
        ({"decide": forgetting_newcomers}, (1, 1, 1)),
    ],
)
def test_a_planted_fault_is_caught(planted, job):
    with pytest.raises(AssertionError, match=r"survivors differ|bad state"):
        explore(*job, Rules(2, **planted))
