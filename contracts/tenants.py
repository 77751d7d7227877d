"""Tenants: how their tasks and sessions are named, and where a bound identity's roles hold.

A task belongs to the tenant that its `Submit` names. Its id and session then start with `TENANT/`,
so two tenants' names cannot collide. The reverse does not hold: a task with no tenant may have any
id, so a prefix alone never proves whose a task is.

An identity that is bound to a tenant has its roles stored as `ROLE@TENANT`. So code that knows
nothing of tenants, such as the first release, finds no role in them.
"""

from collections.abc import Iterable

MAX_TENANT_CHARACTERS = 256
TENANTS_VERSION = 2
"""The format version that has tenants."""


def is_tenant_name(text: object) -> bool:
    return (
        isinstance(text, str) and 0 < len(text) <= MAX_TENANT_CHARACTERS and not {*"/@"} & {*text}
    )


def prefix_of(tenant: str | None) -> str:
    return "" if tenant is None else f"{tenant}/"


def stored_role(role: str, tenant: str | None) -> str:
    return role if tenant is None else f"{role}@{tenant}"


def has_role(stored: Iterable[str], role: str, tenant: str | None) -> bool:
    """Whether these stored roles give `role` over a task of this tenant, or of none."""
    return any(each in (role, stored_role(role, tenant)) for each in stored)
