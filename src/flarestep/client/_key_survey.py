"""Finds out which encryption keys a backend writes with, and which a run's stored data needs."""

from collections.abc import Iterable
from typing import NamedTuple

from flarestep.client._streams import read_page
from flarestep.core.model._envelope import RunAddress
from flarestep.core.ports import Adapter
from flarestep.core.sealing._blobs import keys_of_refs
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import KEYS_MET
from flarestep.core.sharing._port import coordinator_of
from flarestep.core.values._sealed import SealedError


class KeyFacts(NamedTuple):
    """Keys go by their ids. Over HTTP, the first two are the endpoint's."""

    held: list[str]
    writing: str | None
    in_use_until: dict[str, int]
    """Until when any process may have written with each key, or may still. Only a self-hosted store can tell."""


async def key_facts(adapter: Adapter) -> KeyFacts:
    if (ask_endpoint := getattr(adapter, "ask_about_keys", None)) is not None:
        return KeyFacts(**await ask_endpoint(None))
    keys: Keyring | None = getattr(adapter, "keys", None)
    key_use = getattr(adapter, "key_use", None)
    in_use_until = {} if key_use is None else await key_use.in_use_until()
    return KeyFacts([], None, in_use_until) if keys is None else KeyFacts([*keys.ids], keys.writing, in_use_until)


async def keys_of(adapter: Adapter, run: RunAddress) -> list[str]:
    """It reads all that the run has stored. Cloudflare does not show the events that it holds."""
    if (ask_endpoint := getattr(adapter, "ask_about_keys", None)) is not None:
        return list((await ask_endpoint(run))["keys"])
    token = KEYS_MET.set(met := set[str]())
    try:
        for read in (_read_status, _read_history, _read_stream):
            try:
                met.update(await read(adapter, run))
            except SealedError as error:
                met.update([error.key_id] if error.key_id else [])
    finally:
        KEYS_MET.reset(token)
    if (key_use := getattr(adapter, "key_use", None)) is not None:
        met.update(await key_use.keys_of_unread_events(run.instance_id))
    return sorted(met)


# Each of these returns the keys of the blobs that it has seen references to. Opening a text notes its own key.


async def _read_status(adapter: Adapter, run: RunAddress) -> Iterable[str]:
    return keys_of_refs((await adapter.status(run)).output_json)


async def _read_history(adapter: Adapter, run: RunAddress) -> Iterable[str]:
    history = await adapter.history(run)
    payload = None if history.envelope is None else history.envelope.payload_json
    return keys_of_refs(payload, *(step.output_json for step in history.steps))


async def _read_stream(adapter: Adapter, run: RunAddress) -> Iterable[str]:
    after = 0
    while coordinator_of(adapter) is not None and (items := (await read_page(adapter, run, after, 0)).items):
        after = items[-1][0]
    return ()
