"""Connections for arq, made as the bus makes its own: through Sentinel, TLS or to the embedded store."""

import os
from dataclasses import replace
from typing import Any

from redis.asyncio.connection import AbstractConnection, ConnectionPool

from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.redis.topology import topology_of
from acmi_bus.schemas.errors import InvalidArgument


class JobConnections(ConnectionPool):
    """For one short use, since nothing checks that a connection still leads to the primary."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        url = os.environ.get("ACMI_JOBS_REDIS_URL", "").strip() or settings.redis_url
        try:
            self.topology = topology_of(replace(settings, redis_url=url))
        except InvalidArgument as error:
            raise InvalidArgument(str(error).replace("ACMI_REDIS_URL", "ACMI_JOBS_REDIS_URL")) from None
        self._opened: list[AbstractConnection] = []
        self._idle: list[AbstractConnection] = []

    async def get_connection(self, *_: Any, **__: Any) -> AbstractConnection:
        if self._idle:
            return self._idle.pop()
        self._opened.append(connection := await self.topology.connect())
        return connection

    async def release(self, connection: AbstractConnection) -> None:
        self._idle.append(connection)

    async def disconnect(self, inuse_connections: bool = True) -> None:
        for connection in self._opened:
            await connection.disconnect(nowait=True)
