"""A pytest plugin that decides which tests share a process, which start first, and which `--quick` leaves out."""

import gc
import os
from collections import defaultdict

import pytest

# Tests that start workerd, a browser or many processes of their own. Each entry runs in one process, in this order.
_HEAVY = (
    "tests/changes/test_redeploys.py",
    "tests/faults/",
    "tests/runtime/test_processes.py",
    "tests/examples/test_checkout.py",
    "tests/examples/test_demo.py",
    "tests/benchmarks/",
    "tests/examples/",
    "tests/deploy/",
    "tests/web/browser/",
    "tests/docs/",
    "tests/cli/test_init.py",
    "tests/tracing/",
    "tests/encryption/",
)
_QUICK = ("tests/conformance/", "tests/core/", "tests/pipelines/", "tests/protocol/", "tests/stores/conformance/")
_SLOW_BACKENDS = {"workerd", "sqlite", "file", "redis", "postgres"}

_CONFORMANCE_WORKERS = 3
_TESTS_PER_RESTART = 8  # how many ordinary tests on workerd take as long as one that restarts it


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick subset")


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    """Many tests wait for real timers, so it takes several processes to keep a core busy."""
    if config.getoption("--worker-url", None):
        return 0
    cores = os.cpu_count() or 1
    return min(cores, 4) if config.getoption("--quick") else min(3 * cores, 12)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)
    if hasattr(config, "workerinput"):
        items[:] = _in_groups(items)


def pytest_configure():
    gc.set_threshold(100_000)


def pytest_collection_finish():
    """What has been collected stays to the end, and walking it again and again would take a tenth of the time."""
    gc.collect()
    gc.freeze()


def _in_groups(items):
    """Mark the groups for xdist, which hands them out in order. The long ones lead, so that none is left to the end."""
    heavy, on_workerd, rest = {path: [] for path in _HEAVY}, defaultdict(list), defaultdict(list)
    for item in items:
        if path := next(filter(item.nodeid.startswith, _HEAVY), None):
            heavy[path].append(item)
        elif "workerd" in _backends(item):
            on_workerd["one crash" if item.get_closest_marker("shares_a_crash") else item.path].append(item)
        else:
            rest[item.path].append(item)
    # The conformance suite mostly sleeps, which costs nothing while other processes have work for the cores.
    light = sorted(rest.values(), key=lambda items: ("opener" not in items[0].fixturenames, -len(items)))
    for number, group in enumerate([*_share_out(on_workerd.values()), *heavy.values(), *light]):
        for item in group:
            item.add_marker(pytest.mark.xdist_group(f"group{number}"))
            yield item


def _share_out(files):
    """Each process that needs the conformance Worker boots one, so its tests go to only a few."""

    def cost(items):
        crashes = [item for item in items if "crashable" in item.fixturenames]
        return len(items) + _TESTS_PER_RESTART * sum(not item.get_closest_marker("shares_a_crash") for item in crashes)

    shares = [[] for _ in range(_CONFORMANCE_WORKERS)]
    for items in sorted(files, key=cost, reverse=True):
        min(shares, key=cost).extend(items)
    return shares


def _backends(item):
    """A test names its backend in a parameter, or asks for the Worker's fixture."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in parameters if isinstance(value, str)}
    return names | {"workerd"} if "conformance_worker" in item.fixturenames else names


def _is_quick(item):
    return item.nodeid.startswith(_QUICK) and _SLOW_BACKENDS.isdisjoint(_backends(item))
