"""Who may ask: clients' keys with their limits, and the admin token."""

import ipaddress
import os
import secrets
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from moorage.gateway.admit.token_file import ADMIN_TOKEN_VARIABLE
from moorage.spec.findings import CannotRunError, Code, Finding, InputError, Location, error
from moorage.spec.keys import Key, Keys, check_secret, load_keys, short_key
from moorage.spec.secrets import looks_like_a_key

API_KEY_VARIABLE = "MOORAGE_API_KEY"


@dataclass
class Allowance:
    """A token bucket that holds one minute's requests."""

    per_minute: int
    spent: float = 0
    as_of: float = 0

    def spend(self, now: float) -> float:
        """Returns 0 and counts the request, or the seconds until there is room for it."""
        per_second = self.per_minute / 60
        self.spent, self.as_of = max(0, self.spent - (now - self.as_of) * per_second), now
        excess = self.spent + 1 - self.per_minute
        if excess > 0:
            return excess / per_second
        self.spent += 1
        return 0


@dataclass(frozen=True)
class Client:
    name: str
    models: frozenset[str] | None = None
    allowance: Allowance | None = None

    def may_use(self, asked_for: str, model: str) -> bool:
        """A model's name covers its aliases and adapters; one of those covers only itself."""
        return self.models is None or model in self.models or asked_for in self.models


ADMIN = Client("admin")
ANYONE = Client("")


@dataclass
class Access:
    admin_token: str = field(repr=False)
    token_is_generated: bool = False
    api_key: str | None = field(default=None, repr=False)
    key_file: Path | None = None
    local_only: bool = True
    """With no keys: whether only requests that are addressed to this machine are answered."""
    warnings: tuple[Finding, ...] = field(default=(), init=False)
    """About the keys that are in force."""
    variables: frozenset[str] = field(default=frozenset(), init=False)
    """The names of the variables that the key file takes keys from."""
    _clients: dict[bytes, Client] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.reload()

    @property
    def needs_key(self) -> bool:
        return self.api_key is not None or self.key_file is not None

    @property
    def clients(self) -> list[Client]:
        return list(self._clients.values())

    def identify(self, secret: str) -> Client | None:
        """Only digests are compared, so the time taken says nothing about a key."""
        return self._clients.get(_digest(secret))

    def may_be_a_key(self, text: str) -> bool:
        return any(looks_like_a_key(word) or self.identify(word) for word in text.replace(",", " ").split())

    def reload(self) -> None:
        """Read the key file. If it is bad, raise and keep the keys as they were."""
        clients = {_digest(self.api_key): Client(API_KEY_VARIABLE)} if self.api_key else {}
        keys = load_keys(self.key_file) if self.key_file else Keys({})
        clients |= {_digest(key.key): self._client(name, key) for name, key in keys.by_name.items()}
        if twin := clients.get(_digest(self.admin_token)):
            message = f"the key {twin.name} is also the admin token, which can run commands on every node"
            where = Location(None if twin.name == API_KEY_VARIABLE else str(self.key_file))
            raise InputError(error(Code.INVALID_INPUT, message, "give each a value of its own", location=where))
        self._clients = clients | {_digest(self.admin_token): ADMIN}
        given = {API_KEY_VARIABLE: self.api_key, ADMIN_TOKEN_VARIABLE: self.admin_token}
        short = (finding for name, secret in given.items() if secret for finding in short_key(secret, name))
        self.warnings, self.variables = (*short, *keys.warnings), keys.variables

    def _client(self, name: str, key: Key) -> Client:
        allowance = Allowance(key.requests_per_minute) if key.requests_per_minute else None
        before = self.identify(key.key)
        if allowance and before and before.allowance:
            allowance.spent, allowance.as_of = before.allowance.spent, before.allowance.as_of
        return Client(name, None if key.models is None else frozenset(key.models), allowance)


def load_access(host: str, *, api_key_file: Path | None, allow_unauthenticated: bool) -> Access:
    token, api_key = secret_from(ADMIN_TOKEN_VARIABLE), secret_from(API_KEY_VARIABLE)
    access = Access(token or secrets.token_urlsafe(32), not token, api_key, api_key_file, not allow_unauthenticated)
    if not (access.needs_key or allow_unauthenticated or is_loopback(host)):
        message = f"other machines can reach {host or 'every address'}, and no key is set"
        fixes = (f"set {API_KEY_VARIABLE}, or give --api-key-file", "let anyone in with --allow-unauthenticated")
        raise CannotRunError(error(Code.KEYS_REQUIRED, message, *fixes))
    return access


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def secret_from(variable: str) -> str | None:
    try:
        return check_secret(os.environ.get(variable, "").strip()) or None
    except ValueError as cause:
        raise InputError(error(Code.INVALID_INPUT, f"{variable}: {cause}")) from None


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
