"""Seeded sequences of transitions, on which each store must agree with the model."""

import asyncio

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from flarestep.core.model._status import RunFilter, State
from flarestep.core.values._names import child_event_type
from flarestep.runtime._rows import DEFAULT_RETENTION, EventRow, Progress, Verdict
from tests.stores import model_finding
from tests.stores.model import Life, Model
from tests.stores.support import FINISHED, labels, new, note, step, wait

# Few of everything, so that calls meet each other.
IDS = ["a", "b", "c"]
WORKFLOWS = ["orders", "refunds"]
TYPES = ["yes", child_event_type("b")]
KEYS = ["step:1", "step:2", "wait:1", "wait:2", "undo:1"]
BUILDS = ["old", "new", "newer"]
CAUSES = [None, "Boom in charge", "bug at ship", "unknown"]
TAGS = [{"a": "1"}, {"a": "1", "b": "2"}, {"b": "2"}, {"a": "12"}]
BOUNDS = ["created_after", "created_before", "troubled_after", "troubled_before"]
LEASE = 4


class Machine(RuleBasedStateMachine):
    """Each rule is a short story, since calls drawn singly seldom get a run beyond its first lease."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.store, self.model = backend, backend.open(), Model(backend.clock)
        self.loop = asyncio.new_event_loop()
        self.leases = {}

    def teardown(self):
        self.backend.close()
        self.loop.close()

    def ask(self, name, *args, **options):
        async def call():
            return await getattr(self.store, name)(*args, **options)

        return self.loop.run_until_complete(call())

    def both(self, name, *args, **options):
        missing = isinstance(args[0], str) and args[0] in IDS and args[0] not in self.model.runs
        expected = Verdict.MISSING if missing else getattr(self.model, name)(*args, **options)
        assert self.ask(name, *args, **options) == expected, (name, args, options)

    def soon(self, random):
        return self.store.now() + random.choice([-1, 0, 1, 3, 9])

    def order(self, random):
        return {"priority": random.choice([0, 0, 0, 0, 1, -1]), "group": random.choice([None, None, "g", "h"])}

    def new_runs(self, random):
        return [
            new(
                run_id,
                random.choice(WORKFLOWS),
                start_at=random.choice([None, self.soon(random)]),
                parent_id=random.choice([None, "a"]),
                starter_id=random.choice([None, "b"]),
                labels=random.choice([None, *map(labels, TAGS)]),
                **self.order(random),
            )
            for run_id in random.choices(IDS, k=2)
        ]

    def lease_due(self, random):
        query = (
            random.sample(WORKFLOWS, random.randint(1, 2)),
            random.randint(0, 3),
            LEASE,
            random.choice([None, None, random.sample(IDS, 2)]),
        )
        due = self.ask("lease_due", *query)
        leases = {run.lease.id: run.lease for run in due.runs}
        assert due == self.model.lease_due(*query, leases)
        self.note(leases)

    def lease_blocked(self, random):
        query = (random.sample(WORKFLOWS, random.randint(1, 2)), random.choice(BUILDS), random.randint(0, 2), LEASE)
        leased = self.ask("lease_blocked", *query)
        leases = {run.lease.id: run.lease for run in leased}
        assert leased == self.model.lease_blocked(*query, leases)
        self.note(leases)

    def note(self, leases):
        for run_id, lease in leases.items():
            earlier = self.leases.setdefault(run_id, [])
            assert not earlier or lease.epoch > earlier[-1].epoch
            earlier.append(lease)

    def request(self, random, run_id):
        controls = ["restart", "retry", "retry", "cancel", "pause", "resume", "resume"]
        match random.choice(["post_event"] * 4 + ["send_or_start"] * 2 + controls):
            case "send_or_start":
                run = new(run_id, random.choice(WORKFLOWS), **self.order(random))._replace(
                    envelope=random.choice("pqr")
                )
                self.both("send_or_start", run, random.choice(["yes", "also"]), random.choice("123456"), "x")
            case "post_event":
                self.both("post_event", run_id, random.choice(TYPES), random.choice("123"), random.choice(["", "x"]))
            case "restart":
                self.both("restart", run_id, random.choice("123"), repeat_effects=random.random() < 0.3)
            case "retry":
                self.both("retry", run_id, note(random.randint(1, 3)))
            case name:
                self.both(name, run_id)

    def write(self, random, lease):
        rare = ["renew", "skip_event", "set_recoveries", "begin_ending", "request", "request"]
        match random.choice(["record"] * 3 + ["take_event"] * 3 + rare):
            case "record":
                marks = {"claimed": random.random() < 0.3, "undoable": random.random() < 0.3}
                self.both(
                    "record",
                    lease,
                    step(random.choice(KEYS), random.randint(0, 2), random.choice(list(Progress)), **marks),
                )
            case "take_event":
                self.both("take_event", lease, wait(random.choice(KEYS[2:4]), self.soon(random)), random.choice(TYPES))
            case "skip_event":
                if taken := self.taken(random, lease):
                    self.both("skip_event", lease, *taken[0][:2], random.choice("xyz"))
            case "renew":
                assert self.store.renew([lease], LEASE) == [self.model.renew(lease, LEASE)]
            case "set_recoveries":
                self.both("set_recoveries", lease, random.randint(0, 3))
            case "begin_ending":
                self.both("begin_ending", lease, random.choice(['"one"', '"two"']))
            case "request":
                self.request(random, lease.id)

    def taken(self, random, lease):
        """A worker skips, or puts back, only an event that a wait has consumed."""
        life = self.model.runs[lease.id].life if lease.id in self.model.runs else Life()
        taken = sorted(life.event_ids - {(event[0], event[3]) for event in life.events})
        return [EventRow(*event, "back") for event in random.sample(taken, min(len(taken), 1))]

    seeds = st.randoms(use_true_random=True)

    @initialize(random=seeds)
    def begin(self, random):
        self.both("create", self.new_runs(random))

    @rule(random=seeds)
    def a_worker_takes_a_turn(self, random):
        self.lease_blocked(random)
        self.lease_due(random)
        for leases in self.leases.values():
            lease = leases[-1] if random.random() < 0.9 else random.choice(leases)
            for _ in range(random.randint(0, 3)):
                self.write(random, lease)
            if (fate := random.random()) < 0.5:
                state = random.choice([State.WAITING, State.BLOCKED, State.QUEUED])
                self.both(
                    "park",
                    lease,
                    state,
                    random.choice([None, self.soon(random)]),
                    random.sample(TYPES, random.randint(0, 2)),
                    random.choice([[], ["hold"]]),
                    random.choice([None, *BUILDS]),
                    random.choice(CAUSES),
                )
            elif fate < 0.6:
                self.both("continue_run", lease, random.choice("pqr"), [])
            elif fate < 0.8:
                self.both(
                    "finish",
                    lease,
                    random.choice(FINISHED),
                    random.choice([None, "1"]),
                    random.choice([None, "2"]),
                    random.choice([0, 2, 9]),
                    (),
                    random.choice(CAUSES),
                )
        self.backend.clock.now += random.choice([0, 0, 1, LEASE])

    @rule(random=seeds)
    def clients_make_requests(self, random):
        for run_id in IDS:
            self.request(random, run_id)

    @rule(random=seeds)
    def time_passes(self, random):
        self.backend.clock.now += random.choice([0, 1, LEASE])
        self.both("prune", random.randint(1, 2), DEFAULT_RETENTION)
        self.both(
            "attend", random.choice("xy"), random.sample(WORKFLOWS, 1), random.choice([0, 5]), random.randint(0, 3)
        )
        self.both("served", WORKFLOWS)
        if random.random() < 0.3:
            swept = random.sample(IDS, 1)
            assert sorted(self.ask("sweep", swept, 9)) == self.model.sweep(swept)
        self.both("advance_cursor", "nightly", random.choice([None, 0, 1]), random.randint(0, 1), self.new_runs(random))
        assert self.ask("cursors") == self.model.cursors
        self.both("create", self.new_runs(random))
        if random.random() < 0.5:  # a search is many statements
            self.find(random)

    def find(self, random):
        def seldom(*choices):
            return random.choice(choices) if random.random() < 0.3 else None

        rows = [self.model.read(run_id) for run_id in self.model.runs]
        times = [self.store.now(), *(row.created_at for row in rows), *(row.updated_at for row in rows)]
        for _ in range(2):
            where = RunFilter(
                seldom(*WORKFLOWS),
                random.choice([None, *[row.state for row in rows]]),
                tags=seldom(*TAGS) or {},
                cause=seldom(*CAUSES),
                retrying=random.random() < 0.1,
                **{bound: random.choice(times) for bound in BOUNDS if random.random() < 0.1},
            )
            first, cursor = self.ask("list_runs", where, 1, None)
            rest = self.ask("list_runs", where, 2, cursor)[0] if cursor else []
            assert first + rest == model_finding.listing(rows, where), where
            assert self.ask("count_runs", where) == model_finding.counts(rows, where), where
        workflow = seldom(*WORKFLOWS)
        expected = model_finding.survey(rows, self.model.endings, workflow, self.store.now())
        assert [sorted(part) for part in self.ask("survey", workflow)] == expected
        assert self.ask("workflows") == sorted({row.workflow for row in rows})

    @invariant()
    def every_run_reads_the_same(self):
        reads = [(name, run_id) for name in ("read", "history", "outlook", "buffered_types") for run_id in IDS]

        async def read_all():
            return await asyncio.gather(*[getattr(self.store, name)(run_id) for name, run_id in reads])

        assert self.loop.run_until_complete(read_all()) == [getattr(self.model, name)(run_id) for name, run_id in reads]


@pytest.mark.parametrize("kind", ["file", "memory", "redis", "postgres"])
def test_a_store_agrees_with_the_model(backend_of, kind):
    seeded = settings(
        max_examples=15 if kind == "postgres" else 50,  # each costs it four times as much
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(backend_of(kind)), settings=seeded)
