"""The backups that the embedded store makes of itself, and the chores that make them."""

import asyncio
import re
import shutil
import stat
from collections import namedtuple

import anyio
import pytest

from acmi_bus.bus import InvalidArgument, NotFound, Unavailable
from acmi_bus.bus.chores import Chore, run_due
from acmi_bus.bus.custody.snapshots import KEPT
from acmi_bus.bus.redis import files
from acmi_bus.bus.redis.schedule import Schedule
from acmi_bus.bus.tenants import Tenants
from acmi_bus.cli.hosts.checks import check_store
from support.background import in_background
from support.embedded import embedded_home
from support.processes import environment, eventually, run_cli

SECRET = "hunter2-correct-horse"


@pytest.fixture
def home(tmp_path):
    with embedded_home(tmp_path / "home") as home:
        yield home


def holders(home):
    paths = home.settings.home.rglob("*")
    return [path for path in paths if path.is_file() and SECRET.encode() in path.read_bytes()]


async def test_short_commands_make_one_private_backup_when_it_is_due(home):
    await home.post("first")
    schedule = Schedule(home.settings.home)
    await eventually((schedule.folder / "due").exists)
    await eventually(lambda: not files.is_locked(schedule.running))
    assert home.backups() == []

    schedule.look_again_in(-1)
    await asyncio.gather(*(home.posts() for _ in range(5)))
    await eventually(lambda: home.backups() and not files.is_locked(schedule.running))
    assert (home.server.folder / "redis.log").read_text().count("Background saving started") == 1
    folder = home.server.backups.path
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.rglob("*")]} == {0}

    findings = {each.check: each for each in await check_store("shell", home.settings, "")}
    assert re.match(r"last made \d{4}-.*; 1 kept", findings["backups"].detail)
    await run_due(home.settings.home)
    assert len(home.backups()) == 1


async def test_a_chore_that_fails_is_reported_and_tried_again_and_holds_up_no_other(home):
    await home.post("first")
    ran, faults = [], [Unavailable("not today")]

    async def flaky(bus):
        if faults:
            raise faults.pop()
        ran.append("flaky")

    async def steady(bus):
        ran.append("steady")

    async def failures():
        await run_due(home.settings.home, [Chore("flaky", 60, flaky), Chore("steady", 60, steady)])
        async with home.bus() as bus:
            return (await bus.log.status())["upkeep"]["failed_chores"]

    assert await failures() == {"flaky": "not today"}
    assert await failures() == {}
    assert ran == ["steady", "flaky"]


async def test_chores_do_not_start_a_store_that_was_stopped(home):
    await home.post("first")
    home.server.stop()
    with pytest.raises(Unavailable, match="cannot reach"):
        await home.posts(starts_store=False, timeout_s=0.05)
    assert not home.server.stop()


async def test_a_chore_that_a_stop_cuts_short_is_no_failure_and_is_due_at_the_next_use(home):
    await home.post("first")
    schedule, ran = Schedule(home.settings.home), []
    await eventually(lambda: (schedule.folder / "due").exists() and not files.is_locked(schedule.running))

    async def stopped_midway(bus):
        ran.append(home.server.stop())
        raise Unavailable("cannot reach it")

    for _ in range(2):
        await run_due(home.settings.home, [Chore("slow", 60, stopped_midway)])
    assert (ran, schedule.failures(), home.server.is_running()) == ([True], {}, False)
    await home.posts()
    await eventually(lambda: home.backups() and not files.is_locked(schedule.running))


async def test_a_store_that_cannot_start_names_the_command_that_takes_every_tenant_back(home):
    await home.post("kept")
    await home.post("another's", tenant="acme")
    async with home.bus() as bus:
        await bus.tokens.create("coder")
    await home.back_up()
    await home.post("too late")
    home.server.stop()
    (snapshot,) = home.server.folder.glob("appendonlydir/*.rdb")
    snapshot.write_bytes(b"not what Redis wrote")

    (finding,) = await check_store("shell", home.settings, "")
    assert "stopped as it started" in finding.detail
    run_cli(environment(ACMI_HOME=home.settings.home), *finding.fix.split()[1:])

    assert (await home.posts(), await home.posts(tenant="acme")) == (["kept"], ["another's"])
    async with home.bus() as bus:
        assert len(await bus.tokens.list()) == 1
        assert (await bus.custody.verify()).differences == []


async def test_a_restore_works_under_running_clients_and_can_be_undone(home):
    await home.post("old")
    await home.back_up()
    async with home.bus() as bus:
        await bus.signals.set("agent:a", "k", "new")
        assert await bus.signals.get("agent:a", "k") == "new"
        replaced = (await asyncio.to_thread(home.restore)).replaced
        assert await bus.signals.all("agent:a") == {}
        await asyncio.to_thread(home.restore, replaced)
        assert await bus.signals.all("agent:a") == {"k": "new"}


async def credentials(bus):
    """A token that stays, a token to revoke, and a sign-in to end."""
    kept, leaked = await bus.tokens.create("kept"), await bus.tokens.create("leaked")
    return kept, leaked, await bus.verifier.grants.begin(kept.token, "cookie", read_only=True)


@pytest.mark.parametrize("way", ["backup", "export"])
async def test_no_restore_brings_back_what_was_revoked(home, tmp_path, way):
    await home.post("old")
    async with home.bus() as bus, home.bus() as server:
        kept, leaked, cookie = await credentials(bus)
        assert await server.verifier.verify("token", leaked.secret)  # which it remembers
        await home.back_up()
        await bus.custody.export_all(tmp_path / "all.jsonl")
        await bus.tokens.revoke(leaked.secret)
        await bus.verifier.grants.revoke_by("cookie", cookie)
        home.server.stop()
        shutil.rmtree(home.server.folder / "appendonlydir")

        home.restore() if way == "backup" else await bus.custody.restore(tmp_path / "all.jsonl")
        home.server.stop()  # it lasts through a restart too
        await server.verifier.revision()
        assert await server.verifier.verify("token", kept.secret) == kept.token
        assert await server.verifier.verify("token", leaked.secret) is None
        assert await server.verifier.verify("cookie", cookie) is None


@pytest.mark.parametrize(("way", "tenant"), [("backup", None), ("backup", "acme"), ("export", "acme")])
async def test_no_restore_brings_back_a_webhook_or_notifier_that_was_removed(home, tmp_path, way, tenant):
    url = "http://127.0.0.1:1/unused"  # no worker runs
    await home.post("old", tenant=tenant)
    async with home.bus(tenant=tenant) as bus:
        for name in ("kept", "cut-off", "added-again"):
            await bus.webhooks.add(name, url, thread="t")
        await bus.webhooks.remove("added-again")
        await bus.webhooks.add("added-again", url, thread="t")
        await bus.notifiers.add(url, service="json")
        await home.back_up()
        await bus.custody.export_all(tmp_path / "all.jsonl")
        await bus.webhooks.rotate("cut-off")
        await bus.webhooks.remove("cut-off")
        await bus.notifiers.remove("json")
        home.server.stop()
        shutil.rmtree(home.server.folder / "appendonlydir")

        home.restore() if way == "backup" else await bus.custody.restore(tmp_path / "all.jsonl")
        assert [webhook.name for webhook in await bus.webhooks.list()] == ["added-again", "kept"]
        assert [row["name"] for row in await bus.consumers.list()] == ["webhook:added-again", "webhook:kept"]
        assert not any(row["disabled"] for row in await bus.consumers.list())
        assert await bus.notifiers.list() == []

        await bus.notifiers.add(url, service="json")
        home.server.stop()  # a restart replays the removals, and must spare this one
        assert len(await bus.notifiers.list()) == 1


async def test_a_backup_from_another_home_delivers_nothing_until_it_is_asked_to(home, tmp_path):
    async with home.bus(tenant="acme") as bus:
        for name in ("one", "two"):
            await bus.webhooks.add(name, "http://127.0.0.1:1/unused", thread="t")
        await bus.notifiers.add("http://127.0.0.1:1/unused", service="json")
    await home.post("owed", tenant="acme")
    await home.back_up()
    sent = []

    async def send(webhook, entry):
        sent.append(webhook.name)

    with embedded_home(tmp_path / "other") as other:
        shutil.copytree(home.server.backups.path, other.server.backups.path)
        other.restore()
        async with other.bus(tenant="acme") as bus, in_background(bus.webhooks.run(send)):
            assert [row["disabled"] for row in await bus.consumers.list()] == [True] * 3
            await bus.consumers.retry("webhook:two")
            await eventually(lambda: sent)
        assert set(sent) == {"two"}


@pytest.mark.parametrize("way", ["backup", "export"])
async def test_going_back_to_before_the_first_token_opens_no_server(home, tmp_path, way):
    await home.post("old")
    await home.back_up()
    home.restore()
    async with home.bus() as bus:
        await bus.custody.export(tmp_path / "one.jsonl")
        assert await bus.tokens.revision() is None
        await bus.tokens.create("coder")
    home.server.stop()
    shutil.rmtree(home.server.folder / "appendonlydir")
    async with home.bus() as bus:
        home.restore() if way == "backup" else await bus.custody.restore(tmp_path / "one.jsonl")
        assert await bus.verifier.has_had_tokens()


async def test_a_waiting_worker_takes_up_the_tenants_that_a_restore_brings_back(home):
    await home.post("another's", tenant="acme")
    working = set()

    async def work(bus):
        working.add(bus.settings.tenant)

    async with home.bus() as bus, Tenants(bus) as tenants, anyio.create_task_group() as tasks:
        await bus.tokens.create("coder", tenant="acme")
        await home.back_up()
        with home.client() as client:
            client.flushall()
            await bus.tokens.create("coder", tenant="later")
            tasks.start_soon(tenants.follow, work)
            await eventually(lambda: "later" in working and client.info()["blocked_clients"])
        await asyncio.to_thread(home.restore)
        await eventually(lambda: "acme" in working)
        tasks.cancel_scope.cancel()


async def test_a_restore_that_is_killed_midway_is_finished_by_the_next_start(home, monkeypatch):
    await home.post("old")
    await home.back_up()
    await home.post("new")

    def move_then_die(source, target, move=shutil.move):
        move(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_then_die)
        home.restore()
    assert await home.posts() == ["old"]


async def test_a_damaged_or_unknown_backup_changes_nothing(home):
    await home.post("old")
    backup = await home.back_up()
    await home.post("new")
    (snapshot,) = (home.server.backups.path / backup.name).glob("*.rdb")
    snapshot.write_bytes(snapshot.read_bytes()[:-1])
    with pytest.raises(Unavailable, match="is damaged"):
        home.restore()
    with pytest.raises(NotFound):
        home.restore("../store/appendonlydir")
    assert await home.posts() == ["old", "new"]


@pytest.mark.parametrize(
    "harm", [("FLUSHALL",), ("DEL", "acme:acmi-bus:log"), ("XDEL", "acmi-bus:log", "1-0")]
)
async def test_backups_rotate_but_not_those_with_events_that_the_store_has_lost(home, harm):
    await home.post("can you hear me?", tenant="acmi-bus-doctor")
    assert await home.back_up() is None
    await home.post("one", "two")
    await home.post("another's", tenant="acme")
    good = await home.back_up()
    with home.client() as client:
        client.execute_command(*harm)
    await home.post("starting over", tenant="later")

    made = [(await home.back_up()).name for _ in range(KEPT + 1)]
    assert len(home.backups()) == KEPT + 1
    assert (home.backups()[0], home.backups()[-1]) == (made[-1], good.name)
    async with home.bus(tenant="acme") as bus:
        assert (await bus.log.status())["upkeep"]["backups_ahead"] == ([] if "XDEL" in harm else [good.name])
        assert (await bus.custody.preview_purge()).only_copies == [good.name]
    home.restore(good.name)
    assert (await home.posts(), await home.posts(tenant="acme")) == (["one", "two"], ["another's"])


async def test_a_backup_rotates_after_archiving_unless_the_archive_is_damaged(home, monkeypatch):
    monkeypatch.setattr("acmi_bus.bus.custody.snapshots.KEPT", 1)
    await home.post("one", "two")
    await home.back_up()
    async with home.bus() as bus:
        assert (await bus.custody.archive(older_than="0s")).events
    good = await home.back_up()
    assert home.backups() == [good.name]

    await home.post("three")
    with home.client() as client:
        (segment,) = client.keys("acmi-bus:log:segment:*")
        client.setrange(segment, client.strlen(segment) - 8, "damaged!")
    later = await home.back_up()
    assert home.backups() == [later.name, good.name]


@pytest.mark.parametrize("job", ["mend_archive", "write_off_damage"])
async def test_a_damaged_archive_is_mended_from_the_newest_backup_that_is_intact(home, job):
    await home.post("one", "two")
    good, broken = await home.back_up(), await home.back_up()
    next((home.server.backups.path / broken.name).glob("*.rdb")).write_bytes(b"")
    async with home.bus() as bus:
        await bus.custody.archive(older_than="0s")
        await home.post("three")
        before = (await bus.log.read(0)).entries
        with home.client() as client:
            client.delete("acmi-bus:log:segment:1")
        assert (await bus.custody.write_off_damage(dry_run=True)).is_in_own_backup
        await getattr(bus.custody, job)()
        assert (await bus.log.read(0)).entries == before
    assert {path.name for path in home.server.backups.path.iterdir()} == {good.name, broken.name}


async def test_on_a_disk_that_is_short_of_room_older_backups_go_and_none_is_made(home, monkeypatch):
    await home.post("first")
    await home.back_up()
    newest = await home.back_up()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Disk", "total free")(10**11, 10**8))
    with pytest.raises(Unavailable, match=r"a backup needs .* free on the disk"):
        await home.back_up()
    assert [path.name for path in home.server.backups.path.iterdir()] == [newest.name]


async def test_a_purge_replaces_the_backups_and_names_the_replaced_files_that_it_spares(home):
    await home.post("kept")
    async with home.bus() as bus:
        await bus.profile.set("service:db", {"password": SECRET})
        await home.back_up()
        replaced = home.server.backups.path / home.restore().replaced  # so that replaced files hold it too
        await bus.log.head()
        with home.client() as client:
            client.config_set("rdbcompression", "no")
        await home.back_up()
        assert len({path.parent for path in holders(home) if "backups" in path.parts}) >= 2

        await bus.keys.delete("acmi:service:db:profile")
        (step,) = (await bus.custody.purge()).left_to_do
        assert f"delete {replaced} " in step
        shutil.rmtree(replaced)
        assert holders(home) == []
        assert len(home.backups()) == 1

        await home.back_up()
        await bus.custody.purge()
        assert len(home.backups()) == 2  # this one had nothing to erase
    home.restore()
    assert await home.posts() == ["kept"]


async def test_a_purge_spares_the_only_copy_of_lost_events_and_says_so_each_time(home):
    await home.post("another's", tenant="acme")
    only_copy = await home.back_up()
    with home.client() as client:
        client.flushall()
    async with home.bus() as bus:
        await bus.profile.set("service:db", {"password": SECRET})
        superseded = await home.back_up()
        await bus.keys.delete("acmi:service:db:profile")
        for _ in range(2):
            (step,) = (await bus.custody.purge()).left_to_do
            assert only_copy.name in step
    assert superseded.name not in home.backups()
    home.restore(only_copy.name)
    assert await home.posts(tenant="acme") == ["another's"]


async def test_a_purge_on_a_disk_with_room_for_one_backup_leaves_one(home, monkeypatch):
    async with home.bus() as bus:
        await bus.profile.set("service:db", {"password": SECRET})
        await home.back_up()
        await bus.keys.delete("acmi:service:db:profile")
        disk = namedtuple("Disk", "total free")
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk(10**11, 0 if home.backups() else 10**10))
        assert (await bus.custody.purge()).left_to_do == []
    assert (len(home.backups()), holders(home)) == (1, [])
    assert (home.server.folder / "redis.log").read_text().count("Background saving started") == 2


async def test_a_redis_of_your_own_has_no_such_backups(bus):
    assert (await bus.log.status())["upkeep"] is None
    with pytest.raises(InvalidArgument, match="only the embedded store"):
        await bus.custody.back_up()
