import asyncio

import pytest

from acmi_bus.bus import Forbidden, InvalidArgument, NotFound, TooLarge
from acmi_bus.bus.access import clients, grants, tokens
from acmi_bus.bus.core.caller import Caller
from support.processes import cli_json, run_cli
from support.service import create_token


def test_the_command_creates_lists_and_revokes(env):
    secret = create_token(env, "agent:coder", "--tenant", "acme", "--read-only", "--expires", "30d")
    (token,) = cli_json(env, "token", "list")["tokens"]
    assert (token["agent"], token["tenant"], token["read_only"]) == ("coder", "acme", True)
    assert token["expires_at"] - token["created_at"] == 30 * 86_400_000
    table = run_cli(env, "token", "list").stdout
    assert (token["id"] in table, secret in table, len(secret.split())) == (True, False, 1)
    assert token["id"] in run_cli(env, "token", "revoke", "-", stdin=f"{secret}\r\n").stdout
    assert secret not in run_cli(env, "token", "revoke", secret, status=1).stderr


async def test_no_secret_reaches_redis_or_the_log(server, bus):
    new, verifier = await bus.tokens.create("coder"), bus.verifier
    cookie = await verifier.grants.begin(new.token, "cookie", read_only=True)
    stored = b"".join(path.read_bytes() for path in server.folder.glob("appendonlydir/*"))
    assert new.token.id.encode() in stored
    assert not any(secret[-32:].encode() in stored for secret in (new.secret, cookie))
    assert new.secret not in repr(new)
    assert await bus.log.head() == 0


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"agent": "user:ada"}, "agent"),
        ({"agent": ""}, "agent"),
        ({"tenant": "acmi"}, "tenant"),
        ({"tenant": ""}, "tenant"),
        ({"expires": "soon"}, "expires"),
        ({"expires": "30"}, "expires"),
        ({"expires": "2020-01-01"}, "expires"),
    ],
    ids=str,
)
async def test_a_bad_option_is_named_and_leaves_the_store_open(server, bus, options, field):
    with pytest.raises(InvalidArgument, match=f"^{field}: "):
        await bus.tokens.create(**{"agent": "coder"} | options)
    assert server.client.keys() == []


async def test_an_unknown_id_is_not_found(bus):
    for unknown in ("0123456789abcdef", "", "\udcff"):
        with pytest.raises(NotFound):
            await bus.tokens.revoke(unknown)


async def test_a_token_cannot_manage_tokens(bus):
    holder = bus.as_caller(Caller("coder", bound=True))
    for call in (holder.tokens.create("coder"), holder.tokens.list(), holder.tokens.revoke("x")):
        with pytest.raises(Forbidden):
            await call


async def test_the_number_of_tenants_is_bounded(bus, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TENANTS", 2)
    for tenant in ("a", "b", "a"):
        await bus.tokens.create("coder", tenant=tenant)
    with pytest.raises(TooLarge, match="tenant"):
        await bus.tokens.create("coder", tenant="c")


async def test_a_full_redis_still_takes_a_revocation(server, bus):
    new, verifier = await bus.tokens.create("coder"), bus.verifier
    assert await verifier.verify("token", new.secret) == new.token
    server.client.config_set("maxmemory", 1)
    try:
        await bus.tokens.revoke(new.token.id)
    finally:
        server.client.config_set("maxmemory", 0)
    assert await verifier.verify("token", new.secret) is None


async def test_a_rebuild_and_a_purge_leave_tokens_alone(bus, env):
    new = await bus.tokens.create("coder")
    await bus.timeline.append("thread:x", source="coder", summary="hello")
    for command in (["verify"], ["rebuild"], ["purge"]):
        run_cli(env, *command)
    assert await bus.tokens.list() == [new.token]


async def test_of_many_racing_uses_of_a_code_at_most_one_wins(bus):
    lent = bus.verifier.grants
    code = await lent.begin((await bus.tokens.create("coder")).token, "code", read_only=False)
    spent = await asyncio.gather(*(lent.spend("code", code) for _ in range(20)))
    assert sum(voucher is not None for voucher in spent) == 1


async def test_a_token_can_store_only_so_many_secrets(server, bus, monkeypatch):
    monkeypatch.setattr(grants, "MAX_SECRETS_PER_TOKEN", 2)
    lent, (one, other) = (
        bus.verifier.grants,
        [(await bus.tokens.create(name)).token for name in "ab"],
    )
    for token in (one, one, other):
        await lent.begin(token, "cookie", read_only=True)
    before = server.client.dbsize()
    with pytest.raises(TooLarge, match="already has 2"):
        await lent.begin(one, "cookie", read_only=True)
    assert server.client.dbsize() == before


async def test_registrations_crowd_out_only_unapproved_clients(bus, monkeypatch):
    monkeypatch.setattr(clients, "MAX_UNAPPROVED", 2)
    known = bus.verifier.clients
    await known.keep("approved", "{}", "token id")
    for name in "abc":
        await known.register(name, "{}")
    assert [await known.find(name) for name in ("approved", *"abc")] == [b"{}", None, b"{}", b"{}"]
