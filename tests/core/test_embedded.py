"""The embedded store on a machine where things go wrong."""

import asyncio
import json
import os
import subprocess
from dataclasses import replace

import hiredis
import pytest

from acmi_bus.bus import Bus, StoreFull, Unavailable
from acmi_bus.bus.redis.programs import Program
from support.embedded import embedded_home, wrapped_server
from support.mcp_client import in_process_tools
from support.processes import ACMI_BUS, environment, eventually
from support.redis_server import RedisServer
from support.windows import PlayedWindow

SLOW_LOAD = "--key-load-delay 20000"  # microseconds a key


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("acmi_bus.bus.redis.embedded._SOCKET_GRACE_S", 0.05)
    with embedded_home(tmp_path / "home") as home:
        yield home


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Makes the servers of these names and versions the only ones on PATH."""
    names = (
        "Redis server v=6.2.6",
        "Redis server v=7.0.15",
        "Redis server v=99.0.1",
        "Valkey server v=99.1.0",
    )
    made = {name.split("=")[1]: wrapped_server(tmp_path / name, says=name) for name in names}
    monkeypatch.setattr("acmi_bus.bus.redis.programs._ALSO_SEARCHED", [])

    def on_path(*versions):
        monkeypatch.setenv("PATH", os.pathsep.join(str(made[version].parent) for version in versions))
        return [made[version] for version in versions]

    return on_path


def has_run(program):
    return program.with_suffix(".ran").exists()


async def test_redis_6_on_path_is_refused_or_passed_over(home, on_path):
    (old,) = on_path("6.2.6")
    with pytest.raises(Unavailable, match=r"only Redis 6\.2\.6 at .*run `.*redis-server>=7"):
        await home.post("refused")
    on_path("6.2.6", "99.0.1")
    await home.post("stored")
    assert await home.posts() == ["stored"]
    assert not has_run(old)


@pytest.mark.parametrize(("version", "name"), [("99.0.1", "Redis"), ("99.1.0", "Valkey")])
async def test_the_server_that_wrote_the_store_is_used_or_named(home, on_path, version, name):
    (writer,) = on_path(version)
    await home.post("kept")
    home.server.stop()

    (older,) = on_path("7.0.15")
    assert await home.posts() == ["kept"]
    home.server.stop()
    writer.rename(writer.with_name("uninstalled"))
    with pytest.raises(Unavailable, match=f"written by {name} {version} .* only Redis 7.0.15"):
        await home.posts()
    assert not has_run(older)
    assert await home.posts(store_program=str(writer.with_name("uninstalled"))) == ["kept"]


async def test_a_store_with_no_record_of_its_server_is_judged_by_its_snapshot(home, on_path):
    data = home.server.folder / "appendonlydir"
    data.mkdir(parents=True)
    (data / "appendonly.aof.1.base.rdb").write_bytes(b"REDIS0013\xfa\tredis-ver\x058.8.0\xfa\nredis-bits")
    on_path("7.0.15", "99.1.0")
    with pytest.raises(Unavailable, match=r"written by Redis 8\.8\.0, .*Redis 7\.0\.15 .* and Valkey 99"):
        await home.posts()


def test_valkey_opens_only_what_redis_wrote_before_they_parted():
    valkey = Program("Valkey", "8.1.0")
    assert valkey.can_open(Program("Redis", "7.2.4"))
    assert not valkey.can_open(Program("Redis", "7.4.0"))
    assert Program("Redis", "8.10.0").can_open(Program("Redis", "8.8.3"))


async def test_redis_6_at_the_url_is_refused_for_reads_and_writes():
    info = b"redis_version:6.2.6\r\n"
    replies = {
        b"INFO": b"$%d\r\n%b\r\n" % (len(info), info),
        b"PING": b"+PONG\r\n",
        b"SCAN": b"*2\r\n$1\r\n0\r\n*0\r\n",
    }
    replies[b"EVALSHA"] = b"-ERR Error compiling script (new function): unexpected symbol near '#'\r\n"

    async def redis_6(reader, writer):
        parser = hiredis.Reader()
        while data := await reader.read(65_536):
            parser.feed(data)
            while command := parser.gets():
                writer.write(replies.get(command[0], b":0\r\n"))
        writer.close()

    server = await asyncio.start_server(redis_6, "127.0.0.1", 0)
    async with server, Bus.connect(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}") as bus:
        for call in (
            lambda: bus.timeline.append("thread:t", source="coder", summary="hello"),
            lambda: bus.profile.get("agent:coder"),
            bus.log.status,
        ):
            with pytest.raises(Unavailable, match=r"is Redis 6\.2\.6, .*needs Redis 7\.0"):
                await call()


async def test_a_store_whose_socket_is_removed_is_reached_and_stopped(home):
    await home.post("before")
    home.server.socket_path.unlink()
    (home.server.folder / "redis.pid").unlink()
    await asyncio.gather(home.post("after"), home.post("after"))
    assert await home.posts() == ["before", "after", "after"]

    home.server.socket_path.unlink()
    assert home.server.stop()
    assert not home.server.stop()


async def test_a_server_with_no_room_names_the_disk_and_goes_on_once_it_has_some(home, tmp_path):
    limited = wrapped_server(tmp_path / "bin", before=f"[ -e {tmp_path}/room ] || ulimit -f 200")
    stored = []
    async with home.bus(store_program=str(limited)) as bus:
        with pytest.raises(StoreFull, match=r"the disk at .* has no room"):
            for number in range(100):
                await bus.timeline.append("thread:t", source="coder", summary=f"{number} {'long ' * 400}")
                stored.append(str(number))
        with pytest.raises(StoreFull):
            await bus.log.status()

        (tmp_path / "room").touch()
        await bus.timeline.append("thread:t", source="coder", summary="again")
        assert [summary.split()[0] for summary in await home.posts()] == [*stored, "again"]
        assert stored and (await bus.custody.verify()).differences == []


async def test_status_fails_when_the_disk_is_full_though_the_server_still_runs(home):
    await home.post("stored")
    command = ["sh", "-c", 'ulimit -f 16; exec "$0" status --json', ACMI_BUS]
    done = subprocess.run(
        command, env=environment(ACMI_HOME=home.settings.home), capture_output=True, text=True
    )
    status = json.loads(done.stdout)
    assert done.returncode == 1
    assert "has no room" in done.stderr and "has no room" in status["full"]
    assert {"memory", "disk"} == {limit["name"] for limit in status["room"]["limits"]}


@pytest.mark.parametrize(
    "answers", ["--loading-process-events-interval-bytes 1024", ""], ids=["answering", "silent"]
)
async def test_callers_wait_for_a_store_that_loads_for_longer_than_their_timeout(home, tmp_path, answers):
    await home.post("before")
    await rewrite_with_more_keys(home, 40)
    slow = str(wrapped_server(tmp_path / "bin", options=f"{SLOW_LOAD} {answers}"))

    async def through_a_tool():
        async with home.bus(store_program=slow, timeout_s=0.5) as bus, in_process_tools(bus) as tools:
            return (await tools.acmi_get(namespace="thread", id="t"))["timeline_recent"][0]["summary"]

    found = await asyncio.gather(home.posts(store_program=slow, timeout_s=0.5), through_a_tool())
    assert found == [["before"], "before"]


async def test_a_load_that_ends_as_the_timeout_does_fails_no_call(bus, monkeypatch):
    store, loading = bus._handle.engine.store, [True, False]

    async def silent_twice(commands, deadline_s, exchange=store._exchange):
        if loading:
            raise TimeoutError
        return await exchange(commands, deadline_s)

    monkeypatch.setattr(store, "_exchange", silent_twice)
    monkeypatch.setattr(store.topology, "is_starting", lambda: loading.pop(0))
    assert await store.call("PING") == b"PONG"


async def test_a_session_that_starts_while_the_store_loads_gets_its_briefing(home, tmp_path):
    await home.post("@claude-code the build is red")
    await rewrite_with_more_keys(home, 60)
    slow = wrapped_server(tmp_path / "bin", options=SLOW_LOAD)
    env = environment(
        HOME=tmp_path, ACMI_HOME=home.settings.home, ACMI_STORE_PROGRAM=slow, ACMI_TIMEOUT_MS=700
    )
    window = PlayedWindow(env, tmp_path, "claude-code")
    try:
        assert "the build is red" in window.hook("SessionStart")
    finally:
        window.kill()


async def rewrite_with_more_keys(home, count):
    """Leaves the store stopped, with all of its keys in the snapshot that Redis loads first."""
    with home.client() as client:
        client.mset({f"other:{number}": os.urandom(1024) for number in range(count)})
    await home.back_up()
    home.restore()


async def test_a_redis_of_your_own_is_waited_for_while_it_loads(settings):
    with RedisServer(*SLOW_LOAD.split(), "--loading-process-events-interval-bytes", "1024") as server:
        server.client.mset({f"other:{number}": os.urandom(1024) for number in range(60)})
        server.client.save()
        server.kill()
        restart = asyncio.create_task(asyncio.to_thread(server.start))
        log = server.folder / "redis.log"
        await eventually(lambda: "Loading RDB" in log.read_text())
        async with Bus.connect(server.url, settings=replace(settings, timeout_s=0.5)) as bus:
            assert await bus.log.head() == 0
        await restart
