"""Sends a config to a running server."""

from pydantic import TypeAdapter

from moorage.app.admin_client import AdminClient
from moorage.spec.change import ApplyRequest, Outcome
from moorage.spec.config import Config


def apply(config: Config, url: str, *, dry_run: bool, allow_restarts: bool) -> Outcome:
    request = ApplyRequest.write(config, dry_run=dry_run, allow_restarts=allow_restarts)
    return TypeAdapter(Outcome).validate_python(AdminClient(url).apply(request))
