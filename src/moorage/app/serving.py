"""Serving: a gateway and a controller, on threads of their own."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from moorage.spec.cluster import Cluster
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError

if TYPE_CHECKING:
    from moorage.server.service import Service


class Server:
    """A running Moorage. Use it as a context manager, or call `close`."""

    def __init__(self, service: "Service") -> None:
        self._service = service

    @property
    def url(self) -> str:
        """Without `/v1`."""
        return self._service.url

    def close(self) -> None:
        """Let open requests finish, stop every engine, and give back every GPU."""
        self._service.stop()
        self._service.ended.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(
    config: Config,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    ray: str | None = None,
    wait_for_nodes: int | None = None,
    rehearse: Cluster | None = None,
    allow_partial: bool = False,
    api_key_file: str | os.PathLike[str] | None = None,
    allow_unauthenticated: bool = False,
) -> Server:
    """Plan, launch, and return once every model answers. Port 0 picks a free port.

    Raises `CannotRunError` when the plan is refused or a replica does not start, with nothing left
    running. With `allow_partial` it is enough that one model answers. Inside a Ray actor that holds
    GPUs, it uses those and asks Ray for no more.
    """
    from moorage.server.service import Options, Service

    key_file = None if api_key_file is None else Path(api_key_file)
    options = Options(host, port, ray, wait_for_nodes, rehearse, allow_partial, key_file, allow_unauthenticated)
    service = Service(config, options)
    try:
        if (failures := service.settled.result().failures) and not allow_partial:
            raise CannotRunError(*failures)
    except BaseException:
        service.stop(at_once=True)
        service.ended.exception()
        raise
    return Server(service)
