"""No deploy repeats, skips or reverses a payment, whatever the workflow, the edit and the moment.

Each seed makes up a workflow (`programs`), edits it (`edits`), and puts its run through deploys, crashes and retries
(`trial`). The `checker` then judges what the provider saw. These tests play a few hundred seeds. To play more:

    nice python -m tests.random_deploys.sweep 0 10000 --keep FOLDER    # on a store and on the fake binding in turn
    nice python -m tests.random_deploys.sweep 0 1000 --host released   # begun by the first release
    python -m tests.random_deploys.sweep 71                            # one trial, with its code and its story

A sweep also counts the harmless edits that blocked a run. A change to the generator gives each seed another meaning.
"""

import pytest

from flarestep.core.calls import _specs
from flarestep.core.replay.journal._frontier import Frontier
from tests.random_deploys.checker import complaints_about
from tests.random_deploys.hosts import HOSTS
from tests.random_deploys.programs import walk
from tests.random_deploys.sweep import trials
from tests.random_deploys.trial import Trial, make_case, play


def check(played):
    stories = []
    for case, host, story in played:
        assert not (complaints := complaints_about(case, story)), f"{complaints} on {host}\n{case}\n{story}"
        stories.append(story)
    return stories


@pytest.mark.parametrize("host", HOSTS)
def test_with_no_edit_no_run_blocks(host):
    stories = check(trials(range(60), host, "none"))
    assert {story.statuses["run"].state for story in stories} == {"complete", "failed"}


@pytest.mark.parametrize("host", HOSTS)
def test_an_edit_under_a_patch_never_blocks(host):
    check(trials(range(100, 140), host, "patch"))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("sort", "seeds"), [("change", 100), ("two changes", 30), ("bug", 40)])
def test_an_edit_moves_no_money_wrongly_and_a_block_heals(host, sort, seeds):
    stories = check(trials(range(200, 200 + seeds), host, sort))
    assert any(story.switches for story in stories), "no run blocked, so none was seen to heal"


@pytest.mark.parametrize("host", HOSTS)
def test_with_no_edit_a_cancel_refunds_every_payment_that_is_not_in_doubt(host):
    refunds = 0
    for case in (make_case(seed, "none") for seed in range(100)):
        story = play(case, HOSTS[host], (Trial.start, Trial.suffer, Trial.cancel, Trial.finish))
        status, requests = story.statuses["run"], [each for each in story.requests if each.run == "run"]
        if status.state == "cancelled" and not (status.error and status.error.undo.type == "EffectInDoubt"):
            undoable = {node.site for node in walk([case.old]) if node.options.get("undo")}
            paid = {each.purpose for each in requests if each.outcome == "paid" and each.site in undoable}
            assert paid <= {each.purpose for each in requests if each.outcome == "refunded"}, f"{case}\n{story}"
            refunds += len(paid)
    assert refunds >= 10


def test_runs_of_the_first_release_end_on_todays_code():
    retried = [85, 254, 1805, 1883, 1888, 2692, 2933]  # by either version, with handlers or sibling tasks
    stories = check(trials([*range(30), *retried], "released"))
    assert sum(0 < story.inherited < len(story.requests) for story in stories) >= 10


def is_caught(rule, host):
    played = trials(range(200, 600), host, "change")
    return any(rule in dict(complaints_about(case, story)) for case, _, story in played)


@pytest.mark.parametrize("host", HOSTS)
def test_the_checker_fails_without_the_frontier(host, monkeypatch):
    monkeypatch.setattr(Frontier, "_expected", lambda *_: None)
    assert is_caught("fired twice", host)


@pytest.mark.parametrize("host", HOSTS)
def test_the_checker_fails_without_the_digests(host, monkeypatch):
    monkeypatch.setattr(_specs, "digest_arguments", lambda *_, **__: "")
    assert is_caught("wrong credit", host)
