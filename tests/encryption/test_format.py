"""The sealed format, and how keys are read."""

import base64
import random

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from flarestep import InvalidInputError
from flarestep.core.sealing._keyring import Keyring
from flarestep.core.sealing._seal import Seal
from flarestep.core.values._sealed import ALTERED, is_sealed, key_id_of
from flarestep.runtime._store import Store
from flarestep.runtime.sealing._store import WITHOUT_DATA, SealedStore
from tests.encryption.deployments import NEW, OLD, id_of

ALPHABET = 'az09 \n\t"\\{}:;=+/é😀\x00\u2028'


def random_text(rng):
    return "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 2, 15, 16, 17, 300])))


@pytest.mark.parametrize("seed", range(4))
async def test_a_text_opens_in_its_place_and_nowhere_else_however_it_is_damaged(seed):
    rng = random.Random(seed)
    keys = [base64.b64encode(rng.randbytes(32)).decode() for _ in range(3)]
    for _ in range(150):
        rng.shuffle(keys)
        text, owner, place = random_text(rng), f"wf_{rng.random()}", random_text(rng)
        writer, reader = Seal(Keyring(",".join(keys)), owner), Seal(Keyring(",".join(keys[::-1])), owner)
        sealed = await writer.seal_async(text, place, deflate=rng.random() < 0.5)
        assert (key_id_of(sealed), sealed.isascii()) == (id_of(keys[0]), True)
        assert reader.open(sealed, place) == text
        assert sealed != writer.seal(text, place)

        assert reader.open(sealed, place + "x") == ALTERED
        assert Seal(Keyring(keys[0]), owner + "x").open(sealed, place) == ALTERED
        assert Seal(Keyring(",".join(keys[1:])), owner).open(sealed, place) == sealed
        for _ in range(10):
            at, junk = rng.randrange(len(sealed)), rng.choice(ALPHABET)
            damaged = rng.choice(
                [sealed[:at] + junk + sealed[at + 1 :], sealed[:at] + sealed[at + 1 :], sealed[: max(at, 7)]]
            )
            opened = reader.open(damaged, place)
            assert is_sealed(opened) or opened == text, damaged  # base64's last letter has bits to spare


def test_the_format_is_what_the_docs_say_in_terms_of_another_library():
    def expand(purpose):
        return HKDFExpand(hashes.SHA256(), 32, purpose).derive(base64.b64decode(OLD))

    sealed = Seal(Keyring(OLD), "wf_1").seal('"4111"', "output")
    mark, version, key_id, body = sealed.removesuffix(";").split(":")
    assert (mark, version, key_id) == ("sealed", "1", expand(b"flarestep id").hex()[:8])
    body = base64.b64decode(body)
    assert AESGCM(expand(b"flarestep cipher wf_1")).decrypt(body[:12], body[12:], b"output") == b't"4111"'


@pytest.mark.parametrize(
    "spell",
    [
        " {a} , {b}\r\n".format,
        "{a}\n{b}".format,
        '"{a},{b},"'.format,
        "{a},{b},{a}".format,
        lambda a, b: f"{a},{b}".replace("=", "").replace("+", "-").replace("/", "_"),
    ],
)
def test_keys_may_be_written_as_people_write_them(spell):
    first = base64.b64encode(b"\xfb\xff" * 16).decode()
    assert Keyring(spell(a=first, b=NEW)).ids == (id_of(first), id_of(NEW))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is set and holds no key"),
        (" , ", "is set and holds no key"),
        (OLD[:-5], "Key 1 of FLARESTEP_ENCRYPTION_KEYS has 39 characters"),
        (f"{OLD},{base64.b64decode(NEW).hex()}", "Key 2 of FLARESTEP_ENCRYPTION_KEYS has 64 characters"),
        (f"{OLD},é{NEW[1:]}", "Key 2 "),
        (f"{OLD},clear", "Only the first can be 'clear'"),
        ([OLD], "are a list"),
    ],
    ids=["empty", "commas", "short", "hex", "accent", "late clear", "list"],
)
def test_bad_keys_are_refused_and_not_shown(text, problem):
    with pytest.raises(InvalidInputError, match=problem) as raised:
        Keyring(text)
    assert OLD[:8] not in str(raised.value)
    assert raised.value.__context__ is None


def test_a_keyring_shows_only_ids():
    assert repr(Keyring(f"Clear,{OLD}")) == f"<Keyring clear {id_of(OLD)}>"


def test_the_wrapper_either_seals_or_passes_on_each_member_of_the_store_port():
    port = {name for name in (*vars(Store), *Store.__annotations__) if not name.startswith("_")}
    assert {name for name in port if not hasattr(SealedStore, name)} == WITHOUT_DATA
