"""Blocking work on threads that never hold up our exit, as a call into a dead Ray cluster would."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def uncancellable() -> Future[T]:
    """A future that can always be given its result, even when one who waited for it has gone."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = uncancellable()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as cause:  # noqa: BLE001  It is raised again to whoever waits.
            future.set_exception(cause)

    threading.Thread(target=run, daemon=True).start()
    return future


async def off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(work))
