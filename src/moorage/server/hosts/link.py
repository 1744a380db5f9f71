"""One session with one node's agent: a thread that carries messages both ways."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from moorage.agent.agent import SyncReply, SyncRequest
from moorage.server.hosts.host import Listener
from moorage.server.pinning import hub_settings
from moorage.spec.node_messages import Goal, NodeSpec
from moorage.spec.routes import Activity
from moorage.spec.tracebacks import described

BEAT_SECONDS = 0.25
GAP_SECONDS = 0.02
"""Between two exchanges, so that a burst of changes travels as one message."""


class NodeLostError(Exception):
    """Its text says why."""


class AgentLink:
    def __init__(self, node: str, session: str, listener: Listener) -> None:
        self._node, self._session, self._listener = node, session, listener
        self._lock = threading.Lock()
        self._spec: NodeSpec | None = None
        self._activity: Mapping[str, Activity] | None = None
        """Like `_spec`, only while it is still to be sent."""
        self._sent = NodeSpec(-1, {})
        self._woken, self._closed = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, sync: Callable[[SyncRequest], SyncReply], on_lost: Callable[[str], None]) -> None:
        """`sync` may raise `NodeLostError`. That ends the link, with a call to `on_lost`."""
        self._thread = threading.Thread(target=self._run, args=(sync, on_lost), name="moorage-link", daemon=True)
        self._thread.start()

    def assign(self, spec: NodeSpec) -> None:
        with self._lock:
            if self._spec is None or spec.version > self._spec.version:
                self._spec = spec
        self.wake()

    def share(self, activity: Mapping[str, Activity]) -> None:
        """It goes with the next beat. Counts that are still to be sent are kept, though their requests have ended."""
        with self._lock:
            ours = {id_: activity[id_] for id_ in activity.keys() & self._sent.processes.keys()}
            unsent = self._activity or {}
            self._activity = {id_: replace(unsent[id_], ongoing=0) for id_ in unsent.keys() - ours.keys()} | ours

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """Waits for an exchange that is under way."""
        self._closed.set()
        self.wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, sync: Callable[[SyncRequest], SyncReply], on_lost: Callable[[str], None]) -> None:
        try:
            self._exchange_until_closed(sync)
        except Exception as cause:  # noqa: BLE001  A node that we no longer hear from must count as lost.
            if not self._closed.is_set():
                on_lost(str(cause) if isinstance(cause, NodeLostError) else f"an unexpected error, {described(cause)}")

    def _exchange_until_closed(self, sync: Callable[[SyncRequest], SyncReply]) -> None:
        known_version = 0
        while not self._closed.is_set():
            self._woken.clear()
            with self._lock:
                spec, activity, self._spec, self._activity = self._spec, self._activity, None, None
                self._sent = spec if spec and spec.version > self._sent.version else self._sent
            reply = sync(SyncRequest(known_version, spec, _hub_settings_for(spec) if spec else {}, activity))
            if reply.telemetry.lines or reply.telemetry.metrics:
                self._listener.saw(self._node, reply.telemetry)
            if reply.report:
                known_version = reply.report.version
                self._listener.reported(self._node, self._session, reply.report)
            time.sleep(GAP_SECONDS)
            if spec is None:  # What a spec sets off often comes at once.
                self._woken.wait(BEAT_SECONDS - GAP_SECONDS)


def _hub_settings_for(spec: NodeSpec) -> dict[str, str]:
    downloads = (process.launch.sources.all() for process in spec.processes.values() if process.goal is Goal.DOWNLOAD)
    return hub_settings() if any(source.commit for sources in downloads for source in sources) else {}
