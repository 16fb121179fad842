"""Judges the bank's tables and runs by the transfers alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from scripts.bank.app import Transfer

OPENING_BALANCE = 1_000_000


def _entries_of(transfer: Transfer) -> list[tuple[int, int, int]]:
    credited = transfer.source if transfer.way == "refused" else transfer.target
    return [(transfer.number, transfer.source, -transfer.cents), (transfer.number, credited, transfer.cents)]


def find_violations(
    transfers: Sequence[Transfer],
    balances: Mapping[int, int],
    entries: Iterable[tuple[int, int, int]],
    runs: Iterable[tuple[int, str]],
) -> Iterator[str]:
    """`runs` are all those in the store, each as the number of its transfer and its state."""
    due, made = Counter(entry for transfer in transfers for entry in _entries_of(transfer)), Counter(entries)
    expected = dict.fromkeys(balances, OPENING_BALANCE)
    for _, account, cents in due:
        expected[account] += cents
    for account, balance in balances.items():
        if balance != expected[account]:
            yield f"wrong balance: account {account} has {balance}, not {expected[account]}"
    for entry in due | made:
        if made[entry] != due[entry]:
            yield f"entry made {made[entry]} times: transfer {entry[0]}, account {entry[1]}"
    endings = Counter((each.number, "failed" if each.way == "refused" else "complete") for each in transfers)
    for run in endings | (found := Counter(runs)):
        if found[run] != endings[run]:
            yield f"wrong runs: transfer {run[0]} has {found[run]} that are {run[1]}"
