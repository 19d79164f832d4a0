"""`export --all`, and what a plain export holds beside the log."""

import asyncio
import io
import json
import stat
from contextlib import suppress
from itertools import count

import anyio
import pytest

from acmi_bus.bus import Bus, Conflict, InvalidArgument
from acmi_bus.bus.access.grants import Grants
from acmi_bus.bus.access.vault import REVISION, TOKENS, Vault
from acmi_bus.bus.core import Change
from acmi_bus.bus.custody import pieces, unlogged
from acmi_bus.bus.custody.backup_format import BackupWriter, Contents, Tenant
from acmi_bus.bus.custody.pieces import Piece
from acmi_bus.bus.redis import Store
from acmi_bus.schemas.events import Unsubscribed
from acmi_bus.schemas.ids import DOCTOR_TENANT
from support.processes import cli_json, eventually, run_cli
from support.redis_server import RedisServer
from support.stored_data import write_everything
from support.stores import contents, populate

THREAD = "thread:builds"
TIMELINE = f"acmi:{THREAD}:timeline"


@pytest.fixture(scope="module")
def second_redis():
    with RedisServer("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
def there(second_redis):
    second_redis.client.flushall()
    return second_redis.client


@pytest.fixture
async def new(second_redis, there, settings):
    async with Bus.connect(second_redis.url, settings=settings) as bus:
        yield bus


async def whole(bus, **options):
    file = io.BytesIO()
    await bus.custody.export_all(file, **options)
    return file.getvalue()


async def plain(bus):
    file = io.BytesIO()
    await bus.custody.export(file)
    return file.getvalue()


def restore(bus, backup):
    return bus.custody.restore(io.BytesIO(backup))


async def post(bus, *summaries):
    for summary in summaries:
        await bus.timeline.append(THREAD, source="coder", summary=summary)
    await bus._handle.engine.views.current()


async def consume(bus, name="audit"):
    """The summaries that are delivered. "bad" is parked."""
    seen = []

    async def handle(entry):
        seen.append(entry.data["event"]["summary"])
        if seen[-1] == "bad":
            raise ValueError

    await bus.consumers.run(name, handle, attempts=1, follow=False)
    return seen


def lasting(client):
    """Every key but those that differ between two stores with the same history."""
    passing = (
        ":sent:",
        ":heads",
        ":cache:",
        ":checkpoints",
        ":revision",
        ":turns",
        ":lease:",
        "}:changes",
        ":log:",
    )
    return {key: value for key, value in contents(client).items() if not any(map(key.__contains__, passing))}


async def fill_two_tenants(bus, client):
    await post(bus, "one", "bad")
    await consume(bus)
    await bus.webhooks.add("ci", "http://127.0.0.1:9/hook", thread=THREAD)
    async with Bus.connect(settings=bus.settings, tenant="acme") as acme:
        await acme.timeline.append(THREAD, source="a", summary="theirs", idempotency_key="k")
        await acme.notifiers.add("http://127.0.0.1:9/topic", service="ntfy")
    client.rpush("acme:acmi:jobs", "a", "b", "a")
    client.zadd(TIMELINE, {"of a script": 5})
    return await bus.tokens.create("coder", tenant="acme")


async def test_the_whole_store_comes_back(bus, new, server, there):
    made = await fill_two_tenants(bus, server.client)
    await write_everything(bus)
    await bus.custody.purge()
    revoked = await bus.tokens.create("gone")
    await bus.tokens.revoke(revoked.secret)
    grants = Grants(bus._handle.engine.shared(Vault))
    cookie = await grants.begin(made.token, "cookie", read_only=True)
    server.client.hset("acmi:notion-sync:rows", "work:login", '{"page":"p1"}')
    server.client.hset("acme:acmi-bus:not-invented-yet", "policy", "30d")
    server.client.hset("acmi-bus:aside", "acmi:agent:x:profile 1@1 string", b"\xff")

    backup = await whole(bus)
    restored = await restore(new, backup)

    assert (restored, restored.tenants) == (await bus.log.head() + 1, [None, "acme"])
    assert lasting(there) == lasting(server.client)
    assert await new.verifier.verify("token", made.secret) == made.token
    assert await new.verifier.verify("token", revoked.secret) is None
    assert (await new.verifier.verify("cookie", cookie)).read_only
    assert (await new.custody.verify()).differences == []
    assert made.secret.encode() not in backup and b"holds secrets" in backup.splitlines()[0]
    async with Bus.connect(settings=new.settings, tenant="acme") as acme:
        await acme.timeline.append(THREAD, source="a", summary="theirs", idempotency_key="k")
        assert await acme.log.head() == 1


async def test_what_is_delivered_during_an_export_is_not_delivered_again(bus, new, server, monkeypatch):
    await post(bus, "one", "bad")
    await consume(bus)
    await post(bus, "two", "three")
    await consume(bus, "slow")
    await bus.consumers.reset("slow", 3)
    send, sent = Store.pipeline, []

    async def go_on_before_the_positions_are_read(store, commands, **options):
        if "acmi-bus:notifiers" in commands[0] and not sent:
            sent.append(True)
            await post(bus, "bad")
            await bus.timeline.append(THREAD, source="a", summary="late", idempotency_key="k")
            assert await consume(bus) == ["two", "three", "bad", "late"]
        return await send(store, commands, **options)

    monkeypatch.setattr(Store, "pipeline", go_on_before_the_positions_are_read)
    assert await restore(new, await whole(bus)) == 4 and sent

    await new.timeline.append(THREAD, source="a", summary="late", idempotency_key="k")
    assert await consume(new) == ["late"]
    assert await consume(new, "slow") == ["three", "late"]
    assert [note["position"] for note in await new.consumers.parked("audit")] == [2]


async def test_a_webhook_that_is_being_sent_is_not_sent_again_and_a_waiting_worker_goes_on(
    bus, new, monkeypatch
):
    monkeypatch.setattr(unlogged, "_SETTLING_S", 60)
    sent, is_sending = [], anyio.Event()

    async def send(webhook, entry):
        sent.append(entry.data["event"]["summary"])
        await is_sending.wait()

    def finish_soon(stage, *_):
        if stage == "exporting":
            asyncio.get_running_loop().call_later(0.05, is_sending.set)

    await bus.webhooks.add("ci", "http://127.0.0.1:9/", thread=THREAD)
    await post(bus, "in flight")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(bus.webhooks.run, send)
        tasks.start_soon(new.webhooks.run, send)
        await eventually(lambda: sent)
        backup = await whole(bus, on_progress=finish_soon)
        await restore(new, backup)
        await post(new, "new")
        await eventually(lambda: "new" in sent)
        tasks.cancel_scope.cancel()
    assert sent == ["in flight", "new"]


class Killed(BaseException):
    pass


async def test_an_import_is_safe_wherever_it_is_killed_and_a_second_one_ends_it(
    bus, new, server, there, monkeypatch
):
    await fill_two_tenants(bus, server.client)
    backup, expected, send = await whole(bus), lasting(server.client), Store.pipeline
    changes = 0

    async def stop_after_some_changes(store, commands, **options):
        nonlocal changes
        if changes <= 0:
            raise Killed
        before = there.info("persistence")["rdb_changes_since_last_save"]
        replies = await send(store, commands, **options)
        changes -= there.info("persistence")["rdb_changes_since_last_save"] != before
        if changes <= 0:  # nothing more reaches Redis, not even the cleaning up
            raise Killed
        return replies

    for allowed in count(1):
        there.flushall()
        changes = allowed
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Store, "pipeline", stop_after_some_changes)
            await restore(new, backup)
            break
        has = there.exists
        assert has(REVISION) or not has("acmi-bus:log", "acme:acmi-bus:log", TOKENS)
        assert has("acmi-bus:consumers") or not has("acmi-bus:log")
        assert has("acmi-bus:log") or not has("acmi-bus:webhooks")
        assert has("acme:acmi-bus:notifiers") or not has(TOKENS)
        there.delete("acmi-bus:custody", "acme:acmi-bus:custody")  # rather than wait for them to run out
        if has("acmi-bus:{access}:importing"):
            await restore(new, backup)
        assert lasting(there) == expected, allowed
    assert allowed > 15


async def test_an_archived_log_is_backed_up_as_events_and_not_as_its_keys(bus, new, server, there):
    await bus.batch(*(bus.timeline.append(THREAD, source="a", summary=f"n{n}") for n in range(700)))
    await bus.batch(*(bus.timeline.append(THREAD, source="a", summary=f"m{n}") for n in range(700)))
    server.client.zadd(TIMELINE, {"of a script": 5})
    await consume(bus)
    await post(bus, "owed")
    await bus.custody.archive(older_than="0s")
    assert server.client.keys("acmi-bus:log:segment:*")

    backup = await whole(bus)
    await restore(new, backup)

    held = {line["key"] for line in map(json.loads, backup.splitlines()) if "key" in line}
    assert held == {TIMELINE, "acmi-bus:consumers", "acmi-bus:log:trimmed"}
    assert await new.timeline.size(THREAD) == 1402 and await consume(new) == ["owed"]
    assert (await new.custody.verify()).differences == []
    there.flushall()
    assert await restore(new, await plain(bus)) == await bus.log.head()


async def test_a_full_redis_can_be_backed_up(bus, new, server, there):
    await fill_two_tenants(bus, server.client)
    server.client.config_set("maxmemory", 1)
    try:
        backup = await whole(bus)
    finally:
        server.client.config_set("maxmemory", 0)
    await restore(new, backup)
    assert lasting(there) == lasting(server.client)


async def test_a_second_run_does_not_revive_a_token_that_was_revoked_in_between(bus, new, monkeypatch):
    made = await bus.tokens.create("coder")
    backup = await whole(bus)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Vault, "announce_change", None)
        await restore(new, backup)
    await new.tokens.revoke(made.secret)
    await restore(new, backup)
    assert await new.tokens.list() == []


async def test_nothing_is_overwritten_and_a_refusal_writes_nothing(bus, new, server, there):
    await fill_two_tenants(bus, server.client)
    backup = await whole(bus)

    async def write_to_the_last_tenant():
        async with Bus.connect(settings=new.settings, tenant="acme") as acme:
            await post(acme, "here first")

    for prepare, message in [
        (write_to_the_last_tenant, "tenant 'acme' has 1 events of its own"),
        (lambda: new.tokens.create("admin"), "has had tokens"),
        (lambda: new.webhooks.add("mine", "http://127.0.0.1:9/", thread=THREAD), "its own 'acmi-bus:"),
    ]:
        there.flushall()
        await prepare()
        before = contents(there)
        with pytest.raises(Conflict, match=f"{message}.*Nothing was imported"):
            await restore(new, backup)
        assert contents(there) == before
    there.flushall()
    with pytest.raises(InvalidArgument, match="no end line"):
        await restore(new, b"".join(backup.splitlines(keepends=True)[:-1]))
    assert there.keys() == []


async def test_keys_of_any_type_size_and_bytes_come_back_in_small_requests(
    bus, new, server, there, monkeypatch
):
    client, large = server.client, bytes(range(256)) * 36_000
    client.set(b"acmi:\xff\n*", b"\x00\xfe")
    client.set("acmi:empty", "")
    client.set("acmi:large", large)
    client.hset("acmi:wide", mapping={b"\xff": large, **dict.fromkeys(range(4000), "")})
    client.zadd("acmi:user:x:hitl-queue", {"a": float("inf"), '{"_position":1,}': 0.1 + 0.2, "c": -1e-300})
    client.zadd("workspace:w:issue:i", {"opened": 1})
    client.sadd("acmi:seen", *range(4000))
    client.rpush("acmi:inbox:x:pending", *(number % 7 for number in range(4000)))
    client.xadd("acmi:audit", dict.fromkeys(range(1600), "x"), id="1-1")
    for number in range(2, 60):
        client.xadd("acmi:audit", {"n": number}, id=f"1-{number}")
    client.pexpire("acmi:seen", 3_600_000)
    send, sizes = Store.pipeline, []

    async def measure(store, commands, **options):
        parts = [part for command in commands for part in command]
        sizes.append((len(parts), sum(len(part) for part in parts if isinstance(part, bytes))))
        return await send(store, commands, **options)

    monkeypatch.setattr(Store, "pipeline", measure)
    await restore(new, await plain(bus))

    assert contents(there) == contents(client)
    assert abs(there.pexpiretime("acmi:seen") - client.pexpiretime("acmi:seen")) < 1000
    assert max(arguments for arguments, _ in sizes) <= 3000 and max(size for _, size in sizes) < 8_000_000


async def test_a_write_that_is_sent_twice_is_made_once(bus, new, server, there, monkeypatch):
    server.client.rpush("acmi:queue", "a", "b")
    backup, send = await plain(bus), Store.pipeline

    async def twice(store, commands, **options):
        await send(store, commands, **options)
        return await send(store, commands, **options)

    monkeypatch.setattr(Store, "pipeline", twice)
    await restore(new, backup)
    assert contents(there) == {"acmi:queue": [b"a", b"b"]}


@pytest.mark.parametrize("is_bridged", [False, True])
async def test_what_scripts_wrote_into_the_buss_own_keys_comes_back(bus, new, server, there, is_bridged):
    client = server.client
    if is_bridged:  # the first post adopts it, and from then on an export takes in what it can
        client.zadd(TIMELINE, {"adopted": 1})
    await populate(bus)
    await post(bus, "ours")
    assert json.loads((await plain(bus)).splitlines()[0])["version"] == 1
    client.zadd(TIMELINE, {"theirs": 2})
    client.set("acmi:agent:coder:signals", '{"heartbeat":1}')
    client.sadd("acmi:agent:list", "script")
    client.sadd("acmi:work:login:sessions", "s2")
    client.hset("acmi:agent:reviewer:active_context", "thread:x", "{}")
    client.delete("acmi:agent:coder:profile")
    client.hset("acmi:agent:coder:profile", "now", "a hash")

    backup = await plain(bus)
    await restore(new, backup)

    assert contents(there, "acmi:") == contents(client, "acmi:")
    rows = [len(line["rows"]) for line in map(json.loads, backup.splitlines()) if "rows" in line]
    assert len(rows) < 6 if is_bridged else rows == [1] * 6


async def test_deleted_content_is_left_out_even_while_the_views_still_hold_it(bus, new, server, there):
    server.client.set("acmi:notes:plain", "hunter2")
    await post(bus, "ours")
    server.client.zadd(TIMELINE, {"hunter2": 1})
    server.client.hset("acmi-bus:aside", f"{TIMELINE} 1@1 members", "hunter2")
    before = {key: server.client.dump(key) for key in ("acmi:notes:plain", TIMELINE, "acmi-bus:checkpoints")}
    await bus.keys.delete("acmi:notes:plain")
    await bus.keys.delete(TIMELINE)
    await bus._handle.engine.views.current()
    for key, dump in before.items():
        server.client.restore(key, 0, dump, replace=True)
    assert b"hunter2" not in await whole(bus)


async def test_views_that_have_lost_their_list_are_not_restored_as_state(bus, new, server, there):
    await populate(bus)
    expected = lasting(server.client)
    server.client.delete("acmi-bus:families")
    server.client.hset("acmi-bus:feeds:made-up", "a", "b")
    await restore(new, await whole(bus))
    assert lasting(there) == expected


async def test_other_applications_keys_are_named_and_taken_only_when_asked_for(bus, new, server, there):
    server.client.mset({"shop:cart:1": "a", "shop:cart:2": "b", "scripts:cursor": "c"})
    server.client.xgroup_create("acmi:jobs", "readers", mkstream=True)
    exported = await bus.custody.export_all(file := io.BytesIO(), include=["scripts:*"])
    assert exported.left_out == ["the empty stream 'acmi:jobs'", "2 of other applications' keys (shop:*)"]
    await restore(new, file.getvalue())
    assert contents(there) == {"scripts:cursor": b"c"}


async def test_a_plain_export_says_what_it_lacks_and_its_restore_is_closed(bus, new, server, there):
    await fill_two_tenants(bus, server.client)
    exported = await bus.custody.export(file := io.BytesIO())
    lacking = ["the tenant acme", "tokens", "consumers' positions", "parked events", "webhooks"]
    assert exported.left_out == lacking
    await restore(new, file.getvalue())
    assert await new.verifier.has_had_tokens() and await new.tokens.list() == []
    assert b"whsec" not in file.getvalue() and not there.keys("acme:*")


@pytest.mark.parametrize("key", [TOKENS, "acmi-bus:webhooks", "other:acmi:agent:a:profile", "acmi-bus:log"])
async def test_the_backup_of_one_tenant_can_hold_only_its_acmi_keys(new, there, key):
    writer = BackupWriter(Contents())
    lines = [writer.tenant(Tenant(None, 0)), writer.piece(Piece(key, "hash", [(b"a", b"b")])), writer.end()]
    with pytest.raises(InvalidArgument, match=r"line 3: .*no place"):
        await restore(new, b"".join([writer.header, *lines]))
    assert there.keys() == []


async def test_a_backup_of_everything_is_replaced_only_by_a_later_one(bus, new, server, tmp_path):
    path = tmp_path / "all.jsonl"
    await fill_two_tenants(bus, server.client)
    await bus.custody.export_all(path)
    await bus.custody.export_all(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    server.client.delete("acme:acmi-bus:log")
    for export in (bus.custody.export, bus.custody.export_all, new.custody.export_all):
        with pytest.raises(Conflict, match="not an earlier backup"):
            await export(path)


async def test_the_commands_say_that_the_file_holds_secrets(bus, second_redis, there, server, env, tmp_path):
    await fill_two_tenants(bus, server.client)
    export = run_cli(env, "export", "--all", tmp_path / "all.jsonl")
    assert "of 2 tenants" in export.stdout and "holds secrets" in export.stderr
    restored = cli_json(env | {"ACMI_REDIS_URL": second_redis.url}, "import", tmp_path / "all.jsonl")
    assert restored["tenants"] == [None, "acme"] and lasting(there) == lasting(server.client)


async def test_having_run_doctor_on_both_stores_does_not_stop_a_move(bus, new, second_redis, settings):
    await post(bus, "kept")
    for url in (settings.redis_url, second_redis.url):
        async with Bus.connect(url, settings=settings, tenant=DOCTOR_TENANT) as doctor:
            await post(doctor, "can you hear me?")

    assert (await bus.custody.export(io.BytesIO())).left_out == []
    assert (await restore(new, await whole(bus))) == await new.log.head() == 1


async def test_a_key_whose_first_piece_is_outdated_during_an_export_is_still_imported(
    bus, new, server, there, monkeypatch
):
    context = "acmi:agent:a:active_context"
    await bus.subscriptions.add("a", "thread:ours")
    server.client.hset(context, mapping={"thread:left": "{}", "thread:stays": "{}"})
    monkeypatch.setattr(pieces, "_ROWS_PER_PIECE", 1)
    read_ahead = unlogged.Unlogged.read_ahead

    async def then_leave(*arguments, **options):
        await read_ahead(*arguments, **options)
        await bus._handle.writer.write_now(Change([Unsubscribed(key=context, thread="thread:left")]))

    monkeypatch.setattr(unlogged.Unlogged, "read_ahead", then_leave)
    await restore(new, await whole(bus))
    assert sorted(there.hkeys(context)) == [b"thread:ours", b"thread:stays"]
