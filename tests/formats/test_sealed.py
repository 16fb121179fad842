"""What was sealed in each version of the format still opens, in the place where it was written.

Run as a module, it writes the fixture of the current version, unless that exists.
"""

import asyncio
import base64
import json
from pathlib import Path

import pytest

from flarestep.client.cloudflare._sealing import InstanceSeal
from flarestep.core.model._envelope import Envelope
from flarestep.core.model._failure import Failure
from flarestep.core.model._status import State
from flarestep.core.ports import Event
from flarestep.core.sealing._blobs import SealedBlobs
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal
from flarestep.core.values._formats import SEALED_FORMAT
from flarestep.core.values._json import dumps
from flarestep.runtime._rows import Progress, RunRow, StepRow
from flarestep.runtime.sealing._rows import RunSeal
from tests.formats.backends import Blobs

FOLDER = Path(__file__).with_name("fixtures") / "sealed"
KEYS, RUN = Keyring(base64.b64encode(bytes(range(32))).decode()), "wf_1"
TEXT, LONG = '"4111 é"', dumps("long " * 4000)
ENVELOPE = Envelope(RUN, "pay", TEXT, "trace", "key", 1, metadata={"tenant": "acme"})
STORED_ENVELOPE = f'["pay","trace","key",1,null,{{"tenant":"acme"}},null,{{"v":2,"salt":"5a17"}}]\n{TEXT}'
FAILURE = Failure("Declined", "4111 is no good", "charge")
STEP = StepRow("step:charge", 1, Progress.DONE, 1, 1, data=TEXT)


async def seal_everything():
    run, instance, blobs = RunSeal(KEYS, RUN), InstanceSeal(KEYS, RUN), SealedBlobs(stored := Blobs(), KEYS)
    run.open_envelope(envelope := run.seal_envelope(STORED_ENVELOPE))
    await blobs.put(f"{RUN}/{blobs.hash_of(RUN, TEXT)}", TEXT)
    return {
        "store": {
            "envelope": envelope,
            "digest key": run.digest_key,
            "step": run.seal_step(STEP).data,
            "event": run.seal_event("go", TEXT),
            "ending": run.seal_ending(TEXT),
            "row": [run.seal_output(TEXT), run.seal_error(dumps(FAILURE.to_dict())), [run.seal_hold(f"hold\n{TEXT}")]],
        },
        "cloudflare": {
            "params": json.loads((await instance.seal_envelope(ENVELOPE)).to_json()),
            "records": [await instance.pack("charge", text) for text in (TEXT, LONG)],
            "event": (await instance.seal_event("go", Event("e1", TEXT))).json,
            "error": (await instance.seal_failure(FAILURE)).to_message(),
        },
        "blobs": stored,
        "item": Seal(KEYS, "stream/1").seal(TEXT, "item"),
    }


@pytest.mark.parametrize("version", range(1, SEALED_FORMAT + 1))
async def test_it_still_opens(version):
    saved = json.loads((FOLDER / f"{version}.json").read_text())
    store, run = saved["store"], RunSeal(KEYS, RUN)
    assert (run.open_envelope(store["envelope"]), run.digest_key) == (STORED_ENVELOPE, store["digest key"])
    assert run.open_step(STEP._replace(data=store["step"])) == STEP
    assert run.open_taken(STEP._replace(key="wait:go", data=store["event"]), "go")[0].data == TEXT
    assert run.open_ending(store["ending"]) == TEXT
    row = run.open_row(RunRow(RUN, "pay", State.FAILED, 1, 1, None, *store["row"]))
    assert (row.output, json.loads(row.error), row.holds) == (TEXT, FAILURE.to_dict(), [f"hold\n{TEXT}"])

    cloudflare, instance = saved["cloudflare"], InstanceSeal(KEYS, RUN)
    assert await instance.open_envelope(Envelope.from_wire(cloudflare["params"], now=1)) == ENVELOPE
    assert [await instance.unpack("charge", record) for record in cloudflare["records"]] == [TEXT, LONG]
    assert await instance.open_event("go", "e1", cloudflare["event"]) == TEXT
    assert await instance.open_failure(Failure.from_message("Error", cloudflare["error"])) == FAILURE

    blobs = SealedBlobs(Blobs(saved["blobs"]), KEYS)
    assert await blobs.get(f"{RUN}/{blobs.hash_of(RUN, TEXT)}") == TEXT
    assert Seal(KEYS, "stream/1").open(saved["item"], "item") == TEXT


if __name__ == "__main__" and not (path := FOLDER / f"{SEALED_FORMAT}.json").exists():
    FOLDER.mkdir(exist_ok=True)
    path.write_text(json.dumps(asyncio.run(seal_everything()), indent=1) + "\n")
