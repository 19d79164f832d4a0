"""What `doctor` checks. Nothing here changes a host's files, or writes in the user's tenant."""

import os
import re
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
import httpx
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from acmi_bus.bus import Bus, BusError, Settings, StoreFull, Upkeep
from acmi_bus.cli.hosts import server_entry, settings_file
from acmi_bus.cli.hosts.catalog import SERVER_NAME
from acmi_bus.cli.hosts.config_file import lookup
from acmi_bus.cli.hosts.hook_table import our_hooks
from acmi_bus.cli.hosts.installation import Installation
from acmi_bus.cli.hosts.server_entry import Connection
from acmi_bus.cli.output import backups_line
from acmi_bus.schemas.ids import DOCTOR_TENANT

_START_TIMEOUT_S = 60
_REPLY_TIMEOUT_S = 10


@dataclass(frozen=True)
class Finding:
    subject: str
    check: str
    detail: str
    fix: str | None = None  # a shell command; None if nothing is wrong


def edit_command(path: Path) -> str:
    return f"${{EDITOR:-vi}} {shlex.quote(str(path))}"


def setup_command(installation: Installation) -> str:
    return f"acmi-bus setup {installation.host.name}{' --project' if installation.project else ''} --write"


async def check_store(subject: str, settings: Settings, fix: str) -> list[Finding]:
    """`fix` is the command that points the subject at another store."""
    try:
        async with Bus.connect(settings=settings) as bus:
            status = await bus.log.status()
    except BusError as error:
        return [
            Finding(subject, "store", str(error), fix if settings.redis_url else _fix_for(error, settings))
        ]
    if status["full"]:
        return [Finding(subject, "store", status["full"], _command_showing_room(settings))]
    store = Finding(subject, "store", f"{status['store']}, tenant {status['tenant'] or '(none)'}")
    if parked := status["parked_count"]:
        store = replace(store, detail=f"{parked} events are missing from the views", fix="acmi-bus rebuild")
    try:
        await _send_mail(settings)
    except BusError as error:
        return [store, Finding(subject, "mail", str(error), fix)]
    except TimeoutError:
        rebuild = f"ACMI_TENANT_ID={DOCTOR_TENANT} acmi-bus rebuild"
        return [store, Finding(subject, "mail", "a message was sent but did not arrive", rebuild)]
    mail = Finding(subject, "mail", f"sent, received and acknowledged in the tenant {DOCTOR_TENANT}")
    return [store, mail, *_check_upkeep(subject, status["upkeep"])]


def _check_upkeep(subject: str, upkeep: Upkeep | None) -> Iterator[Finding]:
    if upkeep:
        yield Finding(subject, "backups", backups_line(upkeep))
        for name, why in upkeep["failed_chores"].items():
            again = "acmi-bus backups make" if name == "backup" else "acmi-bus status"
            yield Finding(subject, name, f"failed when it was last due: {why}", again)


def _fix_for(error: BusError, settings: Settings) -> str:
    """The embedded store's errors name the command that mends them, where there is one."""
    if isinstance(error, StoreFull):
        return _command_showing_room(settings)
    named = re.search(r"run `([^`]+)`", str(error))
    return named[1] if named else "acmi-bus down && acmi-bus status"


def _command_showing_room(settings: Settings) -> str:
    return "acmi-bus status" if settings.redis_url else shlex.join(["df", "-h", str(settings.home)])


async def _send_mail(settings: Settings) -> None:
    reader = f"reader-{secrets.token_hex(4)}"  # two doctors at once must not take each other's mail
    async with Bus.connect(settings=settings, tenant=DOCTOR_TENANT, agent="doctor") as bus:
        await bus.timeline.append("thread:doctor", summary=f"@{reader} can you hear me?")
        with anyio.fail_after(_REPLY_TIMEOUT_S + settings.timeout_s):
            async for message in bus.as_agent(reader).inbox(reader):
                await message.ack()
                break


def check_files(subject: str, installation: Installation) -> Iterator[Finding]:
    """Whatever setup would change is out of date."""
    host, files, fix = installation.host, installation.places[0], setup_command(installation)
    entry = installation.entry() or {}
    exposed = sorted(server_entry.connection_of(host, entry).secrets())
    hooks = list(our_hooks(installation.open(files.hooks))) if files.hooks else []
    installation.add(Connection(), installation.project.stored_tenant() if installation.project else None)

    def finding(part: str, fault: str, path: object) -> Finding:
        if part in installation.changed_parts:
            return Finding(subject, part, f"{fault} {path}", fix)
        return Finding(subject, part, str(path))

    yield finding(
        "config", f"{', '.join(exposed)} is readable in" if exposed else "out of date in", files.servers
    )
    for file in installation.settings_files.values():
        if file.is_exposed:
            chmod = shlex.join(["chmod", "600", str(file.path)])
            yield Finding(subject, "secrets", f"other users can read {file.path}", chmod)
    if host.permissions:
        yield finding("permissions", "our tools stop at a prompt; rules are missing from", files.hooks)
    if files.hooks:
        yield finding("hooks", "out of date in" if hooks else "missing from", files.hooks)
    if host.name == "codex" and hooks:
        yield _check_codex_trust(subject, installation, hooks)
    yield from _check_switches(subject, installation)
    if files.skills:
        yield finding("skill", "missing or out of date in", files.skills)


def _check_switches(subject: str, installation: Installation) -> Iterator[Finding]:
    """These are the user's own settings, so setup leaves them as they are."""
    host, files = installation.host, installation.places[0]
    entry = (*files.scope, host.servers_key, SERVER_NAME)
    switches = [("the server", (*entry, "enabled"), False), ("the server", (*entry, "disabled"), True)]
    if host.hooks_off:
        switches.append(("the hooks", *host.hooks_off))
    for path in dict.fromkeys(filter(None, (files.servers, files.hooks))):
        for part, keys, off in switches:
            if lookup(installation.open(path).data, keys) is off:
                detail = f"{'.'.join(keys)} in {path} turns {part} off"
                yield Finding(subject, "switch", detail, edit_command(path))


def _check_codex_trust(
    subject: str, installation: Installation, hooks: list[tuple[str, int, int]]
) -> Finding:
    """Codex records its trust in the user's config, under each hook's file, event and position."""
    path = installation.places[0].hooks
    assert path
    records = lookup(installation.open(installation.host.user_files().servers).data, ("hooks", "state"))
    untrusted = []
    for event, position, inner in hooks:
        place = re.sub("(?<=.)([A-Z])", r"_\1", event).lower() + f":{position}:{inner}"
        record = lookup(records, [f"{path}:{place}"]) or lookup(records, [f"{path.resolve()}:{place}"])
        if not lookup(record, ["trusted_hash"]) or record.get("enabled") is False:
            untrusted.append(event)
    if untrusted:
        detail = f"Codex will not run the hooks for {', '.join(dict.fromkeys(untrusted))}"
        return Finding(subject, "trust", detail, "codex  # then trust them in /hooks")
    return Finding(subject, "trust", "each hook is on record; /hooks says if one has changed since")


async def check_command(subject: str, installation: Installation, entry: Mapping[str, Any]) -> Finding:
    """Start the server as the host would, but in our own tenant, where the window it opens is not seen."""
    host, fix = installation.host, setup_command(installation)
    program, *arguments = [server_entry.expand(word) for word in server_entry.command_of(entry)] or [""]
    if not shutil.which(program):
        return Finding(subject, "server", f"there is no command {program!r}", fix)
    inherited = {name: value for name, value in os.environ.items() if not server_entry.is_setting(name)}
    environment = inherited | server_entry.settings_of(host, entry) | {"ACMI_TENANT_ID": DOCTOR_TENANT}
    environment.pop(settings_file.VARIABLE, None)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with anyio.fail_after(_START_TIMEOUT_S):
                parameters = StdioServerParameters(command=program, args=arguments, env=environment)
                async with Client(stdio_client(parameters, errlog=log)) as client:
                    tools = (await client.list_tools()).tools
        except Exception:  # the client reports a server that exits in many ways; its last words say more
            log.seek(0)
            reason = (log.read().strip().splitlines() or ["it gave no answer"])[-1]
            edit = edit_command(installation.places[0].servers)
            return Finding(subject, "server", f"{program} does not start: {reason}", edit)
    return Finding(subject, "server", f"starts and lists {len(tools)} tools", None if tools else fix)


async def check_url(subject: str, url: str, token: str, fix: str, *, signs_in_itself: bool) -> Finding:
    """A token decides the tenant, so no mail is sent through a shared server."""
    headers = {"Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    try:
        async with httpx.AsyncClient(timeout=_REPLY_TIMEOUT_S) as client:
            response = await client.post(server_entry.mcp_url(url), json=request, headers=headers)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                if signs_in_itself and not token:
                    return Finding(subject, "service", f"{url} answers; the host signs in by itself")
                detail = f"{url} {'refuses the token' if token else 'needs a token'}"
                return Finding(
                    subject, "service", detail, f"ACMI_TOKEN=NEW_TOKEN {fix} --url {shlex.quote(url)}"
                )
            tools = response.raise_for_status().json()["result"]["tools"]
            (await client.get(server_entry.mcp_url(url).removesuffix("mcp") + "readyz")).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        reason = (
            f"status {error.response.status_code}"
            if isinstance(error, httpx.HTTPStatusError)
            else type(error).__name__
        )
        return Finding(
            subject, "service", f"{url} is not serving ({reason})", "acmi-bus serve  # on that machine"
        )
    return Finding(subject, "service", f"{url} is ready and lists {len(tools)} tools")
