"""The HTTP routes, from the gateway's OpenAPI document."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import chdir

import callboard
from callboard._serve.app import create_app
from support.surface.items import Item, given_item
from support.surface.schemas import schema_default, schema_fields


async def _openapi() -> dict:
    team = callboard.Team("surface", agents=[callboard.Agent("same", python=lambda input: input)])
    async with team.connect("store.db") as client:
        return create_app(client._service).openapi()


def routes() -> Iterator[Item]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        document = asyncio.run(_openapi())
    for url, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"http {method.upper()} {url}"
            yield from _operation(route, operation, document["components"]["schemas"])


def _operation(route: str, operation: dict, types: dict) -> Iterator[Item]:
    yield Item(route)
    for each in operation.get("parameters", ()):
        name = f"{route} {each['in']}.{each['name']}"
        yield given_item(name, route, each["required"], *schema_default(each["schema"], types))
        yield from schema_fields(name, each["schema"], types, given=True)
    bodies = {"body": operation.get("requestBody"), **operation["responses"]}
    for name, body in bodies.items():
        if body and name != "default":
            yield Item(f"{route} {name}")
            yield from (Item(f"{route} {name} header.{h}") for h in body.get("headers", ()))
        for content in (body or {}).get("content", {}).values():
            path = "http error" if name == "default" else f"{route} {name}"
            yield from _answer(path, content["schema"], types, given=name == "body")


def _answer(path: str, schema: dict, types: dict, *, given: bool) -> Iterator[Item]:
    """Many routes answer with one type, whose fields are listed once, under its name."""
    reference = schema.get("items", schema).get("$ref")
    if given or not reference or path == "http error":
        yield from schema_fields(path, schema, types, given=given)
        return
    name = reference.rpartition("/")[2]
    yield Item(path, (f"a list of {name}" if "items" in schema else name,))
    yield from schema_fields(f"http {name}", {"$ref": reference}, types, given=False)
