"""Picks where a server's engines run: this machine, a Ray cluster, or a rehearsal of one."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec

from moorage.planning.rehearsal import MAX_NODES
from moorage.server.hosts.host import Host
from moorage.server.hosts.local import LocalHost
from moorage.server.hosts.on_ray.local_cluster import local_cluster
from moorage.spec.cluster import Cluster
from moorage.spec.findings import CannotRunError, Code, InputError, error


@contextmanager
def open_host(
    ray: str | None, wait_for_nodes: int | None, rehearse: Cluster | None, tell: Callable[[str], None]
) -> Iterator[Host]:
    _check_choice(ray, wait_for_nodes, rehearse)
    rehearses_nodes = rehearse is not None and len(rehearse.nodes) > 1
    if not rehearses_nodes and (ray is None or _inside_actor_with_gpus()):
        with closing(LocalHost(rehearse)) as local:
            yield local
        return

    if not find_spec("ray"):
        message = "running on several nodes needs Ray, which is not installed"
        raise CannotRunError(
            error(Code.RAY_UNREACHABLE, message, 'add the extra: pip install ".[ray]" in the checkout')
        )
    with ExitStack() as stack:
        if rehearse:
            tell(f"starting {len(rehearse.nodes)} nodes on this machine")
            ray = stack.enter_context(local_cluster({node.name: len(node.gpus) for node in rehearse.nodes}))
        # Ray reads its variables when it is imported. Without this one it prints a stack dump on SIGTERM.
        os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
        from moorage.server.hosts.on_ray import connection, ray_host

        tell(f"joining {ray}")
        if wait_for_nodes:
            connection.wait_for_head(str(ray), tell)
        host = stack.enter_context(closing(ray_host.RayHost(str(ray), rehearse)))
        connection.wait_for_nodes(wait_for_nodes or 1, tell)
        yield host


def _check_choice(ray: str | None, wait_for_nodes: int | None, rehearse: Cluster | None) -> None:
    if ray and rehearse:
        raise InputError(error(Code.INVALID_INPUT, "a rehearsal starts its own Ray cluster", "leave out --ray"))
    if wait_for_nodes is not None and (not ray or wait_for_nodes < 1):
        raise InputError(error(Code.INVALID_INPUT, "--wait-for-nodes takes a count of 1 or more, and goes with --ray"))
    if rehearse and len(rehearse.nodes) > MAX_NODES:
        message = f"a rehearsal runs at most {MAX_NODES} nodes, not {len(rehearse.nodes)}"
        raise InputError(error(Code.LIMIT_EXCEEDED, message, "use `moorage plan --cluster` for the whole cluster"))
    if rehearse and len(rehearse.nodes) > 1 and "ray" in sys.modules:
        message = "a rehearsal must set Ray's variables before Ray is imported, and it already is"
        raise CannotRunError(error(Code.RAY_UNREACHABLE, message, "run `moorage serve --rehearse` as its own process"))


def _inside_actor_with_gpus() -> bool:
    """Ray has then reserved the GPUs and set CUDA_VISIBLE_DEVICES. To ask it for more would reserve them twice."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id() and ray.get_gpu_ids())
