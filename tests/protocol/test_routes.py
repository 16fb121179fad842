"""The wire as any HTTP client sees it, on the fake and on workerd."""

import json
import re
import uuid
from datetime import UTC, datetime, timedelta

from flarestep.core.model._records import write_record
from flarestep.core.model._status import History, StepInfo
from flarestep.core.model._wire import read_history, write_history
from flarestep.core.values._json import MAX_DEPTH
from tests.conformance.backends import TOKEN, eventually
from tests.protocol.envelopes import envelope, nested

MEBIBYTE = 1_048_576


async def dispatch(http, *events):
    reply = await http.post("/dispatch", json={"events": events})
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json")
    return reply.json()


async def until(http, event, status):
    seen = {}

    async def probe():
        reply = await http.get(f"/status/{event['id']}", params={"name": event["name"]})
        seen.update(reply.raise_for_status().json())
        return seen["status"] == status

    await eventually(probe, lambda: f"{status}: {seen}")
    return seen


async def test_health_needs_no_token(http):
    del http.headers["authorization"]
    reply = await http.get("/health")
    assert (reply.status_code, reply.json()) == (200, {"status": "ok"})


async def test_every_other_route_needs_the_token(http):
    event = envelope()
    del http.headers["authorization"]
    offers = [None, "", "Bearer", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é"]
    for offer in offers:
        headers = {} if offer is None else {"authorization": offer.encode()}
        reply = await http.post("/dispatch", json={"events": [event]}, headers=headers)
        assert (reply.status_code, reply.text) == (401, "Unauthorized")
    posts = ["events", "cancel", "pause", "resume", "restart", "retry"]
    routes = [
        ("GET", "/runs"),
        ("GET", "/status/a"),
        ("GET", "/history/a"),
        *(("POST", f"/{verb}/a") for verb in posts),
    ]
    assert {(await http.request(*route)).status_code for route in routes} == {401}
    found = await http.get(f"/status/{event['id']}?name=steps/echo", headers={"authorization": f"bearer  {TOKEN}"})
    assert found.status_code == 404


async def test_an_envelope_from_the_typescript_client_runs(http):
    later = (datetime.now(UTC) + timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    now, delayed = envelope(payload={"to": "é"}, metadata={"a": 1}), envelope("second/echo", scheduledAt=later)
    reply = await dispatch(http, now, delayed)
    assert reply.keys() == {"ids", "instances"}
    assert reply["ids"] == [now["id"], delayed["id"]]
    for instance, event, status in zip(reply["instances"], (now, delayed), ("queued", "scheduled"), strict=True):
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", instance.pop("updatedAt"))
        echoed = {key: value for key, value in event.items() if key not in ("payload", "metadata")}
        assert instance == echoed | {"status": status, "created": True}
    status = await until(http, now, "complete")
    assert (status["id"], status["name"], status["output"]) == (now["id"], "steps/echo", {"to": "é"})
    await until(http, delayed, "scheduled")


async def test_a_callers_own_id_is_answered_as_it_was_sent_and_a_repeat_is_a_success(http):
    first = envelope(payload={"n": 1}, id=f"order-{uuid.uuid4()}")
    reply = await dispatch(http, first, first | {"payload": {"n": 2}})
    again = await dispatch(http, first | {"payload": {"n": 3}})
    assert reply["ids"] + again["ids"] == [first["id"]] * 3
    assert [instance["created"] for instance in reply["instances"] + again["instances"]] == [True, False, False]
    status = await until(http, first, "complete")
    assert (status["id"], status["output"]) == (first["id"], {"n": 1})


async def test_a_failure_has_a_name_and_a_message(http):
    await dispatch(http, event := envelope("failures/uncaught"))
    error = (await until(http, event, "failed"))["error"]
    assert error["name"] == "CardDeclined"
    assert error["message"] == 'Step "charge" failed: CardDeclined: Insufficient funds\nCall your bank'


async def test_each_bad_item_is_refused_in_the_expected_words_and_the_good_ones_start(http):
    malformed = [
        (None, "a JSON object"),
        ([], "a JSON object"),
        ({"name": "steps/echo", "payload": {}}, "run id is None"),
        ({"id": "a", "name": "steps/echo"}, "no payload"),
        (envelope(id=7), "run id is 7"),
        (envelope(id="a:b"), "not legal"),
        (envelope(id="-a"), "not legal"),
        (envelope(id="cf_" + "0" * 64), "not legal"),
        (envelope(id="x" * 101), "the limit is 100"),
        (envelope(name=["a"]), "workflow name"),
        (envelope(payload=[1]), "payload is a list"),
        (envelope(payload=nested(MAX_DEPTH + 1)), "levels deep"),
        (envelope(payload=nested(150)), "levels deep"),
        (envelope(metadata=nested(150)), "levels deep"),
        (envelope(metadata="a"), "metadata is a str"),
        (envelope(metadata={"flarestep": "mine"}), "reserved"),
        (envelope(metadata={"flarestep": {"v": 99}}), "Upgrade flarestep"),
        (envelope(metadata={"flarestep": {"v": 1, "payload": '{},"name":"other"'}}), "not finite JSON"),
        (envelope(traceId=0), "traceId is 0"),
        (envelope(idempotencyKey="a\nb"), "control character"),
        (envelope(createdAt=1779613200000), "not a time"),
        (envelope(createdAt="0001-01-01T00:00:00+23:00"), "outside the years"),
        (envelope(scheduledAt="2026-05-24T09:00:00"), "no time zone"),
        (envelope(scheduledAt="9000-01-01T00:00:00.000Z"), "36500 days"),
    ]
    others = [envelope("steps/Echo"), envelope("steps/cron", {"n": "many"})]
    good = [envelope(), envelope("second/echo", nested(MAX_DEPTH), metadata=nested(MAX_DEPTH))]
    reply = await dispatch(http, *(event for event, _ in malformed), good[0], *others, good[1])
    *structural, unknown, unfit = reply["errors"]
    for index, (error, (_, cause)) in enumerate(zip(structural, malformed, strict=True)):
        assert error["error"].startswith(f"Invalid event structure at index {index}: ")
        assert cause in error["error"]
    assert [error["id"] for error in structural[:4]] == ["unknown", "unknown", "unknown", "a"]
    assert unknown["error"] == 'Unknown workflow: steps/Echo. Did you mean "steps/echo"?'
    assert unfit["error"].startswith('Workflow payload validation failed for "steps/cron": n: ')
    assert not any(error["retryable"] for error in reply["errors"])
    assert reply["ids"] == [event["id"] for event in good]
    assert [(await until(http, event, "complete"))["output"] for event in good] == [{}, nested(MAX_DEPTH)]
    history = await http.get(f"/history/{good[1]['id']}?name=second/echo")
    assert history.json()["envelope"]["metadata"] == nested(MAX_DEPTH)


async def test_a_number_too_large_for_json_spoils_only_its_item(http):
    body = json.dumps({"events": [envelope(payload={"n": "huge"}), good := envelope()]}).replace('"huge"', "1e999")
    reply = (await http.post("/dispatch", content=body)).json()
    assert reply["ids"] == [good["id"]]
    assert "not finite" in reply["errors"][0]["error"]


async def test_an_item_that_cannot_be_parsed_spoils_only_itself(http):
    """JavaScript writes half a surrogate pair for text that was cut inside an emoji, and Python writes NaN."""
    unreadable = [
        (envelope(payload={"id": "inner", "text": "cut \ud83d"}), "half of a surrogate pair"),
        ({"payload": None} | envelope(payload={"id": "inner"}, idempotencyKey="\ude00"), "surrogate pair"),
        (envelope(payload=nested(250)), f"within {MAX_DEPTH} levels"),
        (envelope(metadata={"list": "deep"}), f"within {MAX_DEPTH} levels"),
        (envelope(payload={"n": float("nan")}), "NaN"),
    ]
    good = [envelope(payload={"text": '}], "[{ \\', "pair": "\U0001f600", "lists": [[0], [[]]]}), envelope()]
    events = [good[0], *(event for event, _ in unreadable), 0, [0], good[1]]
    body = json.dumps({"note": [[1]], "events": events}, indent=1).replace('"deep"', "[" * 20_000 + "]" * 20_000)
    reply = (await http.post("/dispatch", content=body)).json()
    assert reply["ids"] == [event["id"] for event in good]
    *errors, number, array = reply["errors"]
    for index, (error, (event, cause)) in enumerate(zip(errors, unreadable, strict=True), start=1):
        assert (error["id"], error["index"], error["retryable"]) == (event["id"], index, False)
        assert error["error"].startswith(f"Invalid event structure at index {index}: ")
        assert cause in error["error"]
        assert (await http.get(f"/status/{event['id']}?name=steps/echo")).status_code == 404
    assert ("not int" in number["error"], "not list" in array["error"]) == (True, True)
    assert (await until(http, good[0], "complete"))["output"] == good[0]["payload"]


async def test_a_batch_that_is_cut_short_starts_nothing(http):
    body = json.dumps({"events": [first := envelope(), envelope()]})
    for end in (-1, -2, -3, -10):
        reply = await http.post("/dispatch", content=body[:end])
        assert (reply.status_code, "Nothing was dispatched" in reply.json()["detail"]) == (400, True)
    assert (await http.get(f"/status/{first['id']}?name=steps/echo")).status_code == 404


async def test_a_body_that_is_no_batch(http):
    bodies = [b"", b"{", b"\xff\xfe", b"null", b"[]", b"{}", b'{"events":{}}', b'{"events":[NaN]}', b"[" * 500_000]
    for body in bodies:
        reply = await http.post("/dispatch", content=body)
        assert (reply.status_code, reply.json()["error"]) == (400, "Missing events array")
    assert "recursion limit" in reply.json()["detail"]
    assert await dispatch(http) == {"ids": [], "instances": []}


async def test_a_body_saved_with_a_byte_order_mark_is_read(http):
    body = json.dumps({"events": [event := envelope()]}, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert (await http.post("/dispatch", content=body)).json()["ids"] == [event["id"]]


async def test_too_many_events(http):
    reply = await http.post("/dispatch", json={"events": [{}] * 101})
    assert (reply.status_code, reply.json()) == (413, {"error": "Too many events; maximum is 100"})


async def test_the_size_limit_holds_with_and_without_a_length_header(http):
    async def in_chunks(body):
        for start in range(0, len(body), 65_536):
            yield body[start : start + 65_536]

    for path, size, status in [("/dispatch", 0, 200), ("/dispatch", 1, 413), ("/events/a?name=a&type=a", 1, 413)]:
        body = b'{"events":[]}'.ljust(MEBIBYTE + size)
        for content in (body, in_chunks(body)):
            reply = await http.post(path, content=content)
            assert ("content-length" in reply.request.headers) == (content is body)
            assert reply.status_code == status
            assert status == 200 or reply.json() == {"error": "Payload too large"}


async def test_a_payload_just_under_the_limit_runs(http):
    await dispatch(http, event := envelope(payload={"text": "é" * 520_000}))
    assert (await until(http, event, "complete"))["output"] == event["payload"]


async def test_any_other_path_or_verb_is_not_found(http):
    routes = [("GET", "/dispatch"), ("PUT", "/dispatch"), ("PURGE", "/dispatch"), ("OPTIONS", "/dispatch")]
    routes += [("POST", "/health"), ("GET", "/cancel/a"), ("POST", "/dispatch/a"), ("GET", "/status/"), ("GET", "/")]
    routes += [("GET", http.base_url.join(outside)) for outside in ("/health", "/flowsx/health")]
    for route in routes:
        reply = await http.request(*route)
        assert (reply.status_code, reply.text) == (404, "Not Found"), route


async def test_a_request_about_a_run_says_what_is_wrong(http):
    await dispatch(http, event := envelope())
    await until(http, event, "complete")
    run = f"{event['id']}?name=steps/echo"
    cases = [
        ("GET", f"/status/{event['id']}", b"", 400, "Add ?name="),
        ("GET", f"/status/{run}&wait=-1", b"", 400, "a number from 0 up"),
        ("GET", "/status/%00?name=a", b"", 400, "control character"),
        ("GET", f"/status/{'x' * 272}?name=a", b"", 400, "the limit is 271"),
        ("GET", "/status/a%2Fb%20%C3%A9?name=steps/echo", b"", 404, 'no run "a/b é"'),
        ("POST", f"/events/{run}", b"1", 400, "event type is None"),
        ("POST", f"/events/{run}&type=@child", b"1", 400, "reserves"),
        ("POST", f"/events/{run}&type=go", b"yes", 400, "not JSON"),
        ("POST", f"/events/{run}&type=go", json.dumps(nested(MAX_DEPTH + 1)), 400, "levels deep"),
        ("POST", f"/events/{run}&type=go", b"1", 409, "has ended"),
        ("POST", f"/cancel/{run}", b"", 409, "has ended"),
        ("POST", f"/retry/{run}", b"", 409, "has not failed"),
        ("GET", "/runs?tags=a", b"", 400, "key 'tags' is unknown"),
        ("GET", "/counts?tag=a", b"", 400, "name=value"),
        ("GET", "/runs?cursor=a", b"", 400, "Start the listing again"),
        ("GET", f"/history/{run}&newest_first=1", b"", 400, "true or false"),
    ]
    for method, path, body, status, cause in cases:
        reply = await http.request(method, path, content=body)
        assert reply.status_code == status, (path, reply.text)
        assert cause in reply.json()["error"]


async def test_an_event_and_the_controls_by_hand(http):
    await dispatch(http, event := envelope("steps/guarded"))
    run = f"{event['id']}?name=steps/guarded"
    await until(http, event, "waiting")
    assert (await http.post(f"/pause/{run}")).json() == {"ok": True}
    await until(http, event, "paused")
    await http.post(f"/resume/{run}")
    await http.post(f"/events/{run}&type=go", content=b' {"big": 9007199254740993, "whole": 2.0}\n')
    assert repr((await until(http, event, "complete"))["output"]) == "{'big': 9007199254740993, 'whole': 2.0}"


def test_a_history_carries_each_result_once_and_gives_its_record_back():
    record = write_record("value", output := '{"note":"a long result}"}', 5, "1=abc")
    text = write_history(History([StepInfo("pay", "step", "complete", output_json=output, record=record)]))
    (step,) = read_history(json.loads(text)).steps
    assert (text.count("a long result"), step.output_json, step.record) == (1, output, record)
