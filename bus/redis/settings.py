"""Where the bus is and who is calling, from the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from platformdirs import user_data_path

from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import InvalidArgument

_EMBEDDED = "embedded"  # as ACMI_REDIS_URL, it names that store outright


@dataclass(frozen=True)
class Settings:
    redis_url: str | None = field(default=None, repr=False)  # None: the embedded store
    home: Path = field(default_factory=lambda: user_data_path("acmi-bus", appauthor=False))
    # The server that the embedded store tries first, for a process that lacks the shell's PATH.
    store_program: str | None = field(default=None, kw_only=True, compare=False)
    tenant: str | None = None
    agent: str | None = None
    project: str | None = field(default=None, kw_only=True)  # "*" for none, even in a repository
    job: str | None = field(default=None, kw_only=True)  # set by `acmi-bus run` for its command
    timeout_s: float = 4.0
    durable: bool = True  # False only for a throwaway store
    starts_store: bool = field(default=True, kw_only=True)  # and its chores; False in the chores' own process
    replicas: int | None = None  # how many must have a write before it is acknowledged; None: one, if any
    # Set if acmi-mcp's variables named the server: the tenant they gave, and acmi-mcp 2.0's default one.
    acmi_mcp: tuple[str | None, str] | None = None

    def __post_init__(self) -> None:
        if self.tenant is not None:
            ids.tenant(self.tenant)
        if self.agent is not None:
            object.__setattr__(self, "agent", ids.agent(self.agent, "ACMI_AGENT_ID"))
        if self.project is not None:
            ids.project(self.project, "ACMI_PROJECT")
        if self.job is not None:
            ids.label(self.job, "ACMI_JOB")
        object.__setattr__(self, "home", Path(self.home).expanduser().resolve())

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> Settings:
        # Hosts' config templates often leave a variable blank; that means unset.
        env = {name: value.strip() for name, value in environ.items() if value.strip()}
        inherited_url = None if "ACMI_REDIS_URL" in env else _upstash_url(env) or _host_url(env)
        inherited_tenants = (env.get("ACMI_TENANT_ID"), env.get("ACMI_DEFAULT_TENANT", "madez"))
        url = env.get("ACMI_REDIS_URL", inherited_url)
        return cls(
            redis_url=None if url == _EMBEDDED else url,
            acmi_mcp=inherited_tenants if inherited_url else None,
            home=Path(env["ACMI_HOME"]) if "ACMI_HOME" in env else cls().home,
            store_program=env.get("ACMI_STORE_PROGRAM"),
            tenant=env.get("ACMI_TENANT_ID"),
            agent=env.get("ACMI_AGENT_ID"),
            project=env.get("ACMI_PROJECT"),
            job=env.get("ACMI_JOB"),
            timeout_s=_whole_number(env, "ACMI_TIMEOUT_MS", 4_000, least=1) / 1000,
            replicas=_whole_number(env, "ACMI_REPLICAS", 0) if "ACMI_REPLICAS" in env else None,
        )


def _upstash_url(env: Mapping[str, str]) -> str | None:
    url, token = env.get("UPSTASH_REDIS_REST_URL"), env.get("UPSTASH_REDIS_REST_TOKEN")
    if not url and not token:
        return None
    try:
        host = urlsplit(url if url and "//" in url else f"//{url or ''}").hostname
    except ValueError:
        raise InvalidArgument("write it as https://NAME.upstash.io", field="UPSTASH_REDIS_REST_URL") from None
    if not host or not token:
        raise InvalidArgument("set both UPSTASH_REDIS_REST_URL and UPSTASH_REDIS_REST_TOKEN, or neither")
    return f"rediss://default:{quote(token, safe='')}@{host}:6379"


def _host_url(env: Mapping[str, str]) -> str | None:
    if not any(f"ACMI_REDIS_{part}" in env for part in ("HOST", "PORT", "PASSWORD", "DB")):
        return None
    host = env.get("ACMI_REDIS_HOST", "127.0.0.1")
    login = f":{quote(env['ACMI_REDIS_PASSWORD'], safe='')}@" if "ACMI_REDIS_PASSWORD" in env else ""
    port, database = _whole_number(env, "ACMI_REDIS_PORT", 6379), _whole_number(env, "ACMI_REDIS_DB", 0)
    return f"redis://{login}{f'[{host}]' if ':' in host else host}:{port}/{database}"


def _whole_number(env: Mapping[str, str], name: str, default: int, least: int = 0) -> int:
    text = env.get(name, str(default))
    if not text.isdecimal() or len(text) > 9 or int(text) < least:
        raise InvalidArgument(f"must be a whole number from {least} to 999999999", field=name)
    return int(text)
