"""Tenants: how their tasks and sessions are named.

A task belongs to the tenant that its `Submit` names. Its id and session then start with `TENANT/`,
so two tenants' names cannot collide. The reverse does not hold: a task with no tenant may have any
id, so a prefix alone never proves whose a task is.
"""

MAX_TENANT_CHARACTERS = 256


def is_tenant_name(text: object) -> bool:
    return (
        isinstance(text, str) and 0 < len(text) <= MAX_TENANT_CHARACTERS and not {*"/@"} & {*text}
    )


def prefix_of(tenant: str | None) -> str:
    return "" if tenant is None else f"{tenant}/"
