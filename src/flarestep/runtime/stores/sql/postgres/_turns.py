"""Decides how many runs to lease from each lane, by priority and in turns, as `stores/_lanes.py` describes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from flarestep.runtime.stores._lanes import PLAIN_LANE, TURN_STEP


class Offer(NamedTuple):
    """A lane that has due runs. Of a workflow's offers, the lowest goes first."""

    rank: str
    turn: int
    due: int
    seq: int
    workflow: str
    lane: str
    runs: int


class Plan(NamedTuple):
    order: list[tuple[str, str]]
    """A workflow and a lane for each run to lease."""
    lane_turns: dict[tuple[str, str], int]
    """The new turns of the lanes that are served, the plain ones too."""
    turns: dict[tuple[str, str], int]
    """The new turns, by workflow and rank."""


def plan_turns(offers: Iterable[Offer], turns: Iterable[tuple[str, str, int]], limit: int) -> Plan:
    """`turns` has a workflow, a rank and its turn, for all the workflows that were asked for."""
    plan = Plan([], {}, {})
    by_rank: dict[str, dict[str, int]] = defaultdict(dict)
    for workflow, rank, turn in turns:
        by_rank[rank][workflow] = turn
    left: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers:
        left[offer.workflow].append(offer)
    firsts = {workflow: min(its_offers) for workflow, its_offers in left.items()}

    def place(offer: Offer) -> tuple[str, int, int, int]:
        return offer.rank, by_rank[offer.rank].get(offer.workflow, 0), offer.due, offer.seq

    while firsts and len(plan.order) < limit:
        offer = min(firsts.values(), key=place)
        workflow, rivals, turn = offer.workflow, by_rank[offer.rank], offer.turn
        plan.order.append((workflow, offer.lane))
        others = max([its_turn for other, its_turn in rivals.items() if other != workflow], default=0)
        if offer.lane != PLAIN_LANE or not turn == rivals.get(workflow, 0) > others:  # or it is at the back already
            turn = rivals[workflow] = max(others, rivals.get(workflow, 0)) + TURN_STEP
            plan.turns[workflow, offer.rank] = plan.lane_turns[workflow, offer.lane] = turn
        left[workflow].remove(offer)
        if offer.runs > 1:  # its turn is now unlike any other, so its next run's due time decides nothing
            left[workflow].append(offer._replace(turn=turn, runs=offer.runs - 1))
        if left[workflow]:
            firsts[workflow] = min(left[workflow])
        else:
            del firsts[workflow]
    return plan
