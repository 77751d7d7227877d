"""Who is calling, and what they may see."""

import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from callboard._client import Client
from callboard._gateway.errors import RefusalError
from callboard._identities.tokens import identity_of_token
from callboard._task import purged, unknown_task
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Status

_bearer = HTTPBearer(auto_error=False, description="From `callboard keys token NAME`.")


@dataclass(frozen=True)
class Bearer:
    identity: str
    roles: tuple[str, ...]
    client: Client
    """Signs as this identity."""
    _token: str

    def __repr__(self) -> str:
        return f"Bearer({self.identity!r})"

    def require(self, *roles: str) -> None:
        """Any one of them will do."""
        if not set(roles) & set(self.roles):
            wanted = " or ".join(map(repr, roles))
            raise CallboardError(
                "forbidden",
                f"{self.identity!r} lacks the role {wanted}. Use an identity that has it.",
            )

    @property
    def sees_all(self) -> bool:
        return "read" in self.roles or "approve" in self.roles

    def sees(self, status: Status) -> bool:
        return self.sees_all or status.submitter == self.identity

    async def visible_status(self, task_id: str) -> Status:
        """Also of a task that no router has opened yet. Another's task is as if there were none."""
        status = await self.client.task(task_id)._standing()
        if status is None or not self.sees(status):
            raise unknown_task(task_id)
        if status.purged:
            raise purged(task_id)
        return status

    def confirm(self) -> None:
        """For long answers, which a revocation must end too."""
        _identity(self.client, self._token)


def _identity(client: Client, token: str) -> str:
    keys = client._desk.post.keys
    keys.refresh(now=True)  # One `stat`, so that a revocation holds from the very next request.
    if identity := identity_of_token(keys.roster, token):
        return identity
    raise _unauthorized("This token is unknown or revoked.", 'Bearer error="invalid_token"')


def _unauthorized(cause: str, challenge: str) -> RefusalError:
    message = f"{cause} `callboard keys token NAME` prints one."
    return RefusalError(401, "unauthorized", message, {"WWW-Authenticate": challenge})


async def _authenticate(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Bearer:
    if given is None:
        raise _unauthorized("Send the header `Authorization: Bearer TOKEN`.", "Bearer")
    client: Client = request.app.state.client
    identity = _identity(client, given.credentials)
    request.app.state.rate.spend(identity, time.monotonic())
    roles = client._desk.post.keys.roster.roles(identity)
    return Bearer(identity, roles, client._acting_as(identity), given.credentials)


Caller = Annotated[Bearer, Depends(_authenticate)]
