import asyncio
import gc
import signal

import pytest
from redis import exceptions as redis_errors
from redis.asyncio.connection import Connection

from acmi_bus.bus.redis.wire import Wire
from support.redis_server import RedisServer

pytestmark = pytest.mark.direct("it opens connections of its own")

NEVER_ANSWERED = ("BLPOP", "nothing", 0)


def in_s(seconds):
    return asyncio.get_running_loop().time() + seconds


async def opened(port):
    connection = Connection(host="127.0.0.1", port=port, lib_name=None, lib_version=None)
    await connection.connect()
    return connection


@pytest.fixture
async def wire(server):
    wire = await Wire.over(await opened(server.port))
    yield wire
    await wire.close()


async def test_replies_come_in_order_even_if_they_span_many_reads(wire):
    long = b"x" * 3_000_000
    replies = await wire.ask([("ECHO", long), ("GET", "absent"), ("EXISTS", "absent")], in_s(60))
    assert replies == [long, None, 0]


async def test_an_earlier_deadline_does_not_end_a_later_round_trip(wire):
    assert await wire.ask([("PING",)], in_s(60)) == [b"PONG"]
    wire._protocol._deadline_s = in_s(0.01)
    wire._protocol._set_alarm()
    assert await wire.ask([("BLPOP", "nothing", 0.1)], in_s(60)) == [None]


async def test_a_short_deadline_holds_after_a_long_one(wire):
    await wire.ask([("PING",)], in_s(600))
    with pytest.raises(TimeoutError):
        await wire.ask([NEVER_ANSWERED], in_s(0.02))


async def test_a_connection_that_the_server_closed_fails_at_once(wire, server):
    (number,) = await wire.ask([("CLIENT", "ID")], in_s(60))
    waiting = wire.ask([NEVER_ANSWERED], in_s(600))
    server.client.client_kill_filter(_id=number)
    with pytest.raises(redis_errors.ConnectionError):
        await waiting
    with pytest.raises(redis_errors.ConnectionError):
        wire.ask([("PING",)], in_s(600))


async def test_a_server_that_turned_the_connection_away_is_heard():
    with RedisServer() as server:
        server.client.config_set("maxclients", 1)
        connection = await opened(server.port)
        while not connection._reader._buffer:
            await asyncio.sleep(0.001)
        wire = await Wire.over(connection)
        with pytest.raises(redis_errors.ConnectionError, match="max number of clients"):
            await wire.ask([("PING",)], in_s(600))
        await wire.close()


async def test_what_a_closed_wire_had_not_sent_is_not_sent_later():
    with RedisServer() as server:
        connection = await opened(server.port)
        sock = connection._writer.get_extra_info("socket")
        wire = await Wire.over(connection)
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            await wire.ask([("SET", "late", b"x" * 30_000_000)], in_s(0.01))
        await wire.close()
        await asyncio.sleep(0)
        assert sock.fileno() == -1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_wire_that_nobody_holds_gives_up_its_socket(server):
    async def drop():
        wire = await Wire.over(await opened(server.port))
        await wire.ask([("PING",)], in_s(600))
        sock = wire.connection._writer.get_extra_info("socket")
        del wire
        gc.collect()
        await asyncio.sleep(0)
        return sock.fileno()

    assert asyncio.run(drop()) == -1
