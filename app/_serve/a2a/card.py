"""The agent card, and the address at which a caller reaches this gateway."""

import re
from collections.abc import Mapping

import msgspec
from a2a import types as a2a
from a2a.utils.constants import PROTOCOL_VERSION_1_0, TransportProtocol
from fastapi import Request, Response
from google.protobuf.json_format import MessageToDict

from callboard._serve.a2a.bindings import JSON
from callboard._serve.exposed import ExposedFlow
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import digest

EXTENSION = "urn:callboard:a2a:v1"
TEXT, ANY_FILE = "text/plain", "*/*"
_CONVENTIONS = (
    "A message's `metadata.skill` chooses the skill, and the default is the first. A lone data "
    "part is the arguments, which fit the skill's `inputSchema` here."
)
_BASE_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?(/[\w.~%-]+)*", re.ASCII)


def base_url(request: Request) -> str:
    """Anyone can send these headers, but they change only the reply to the one who did."""

    def forwarded(name: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    scheme = forwarded("proto").lower() or request.scope["scheme"]
    host = forwarded("host") or request.headers.get("host", "")
    if not _BASE_URL.fullmatch(url := f"{scheme}://{host}{forwarded('prefix').rstrip('/')}"):
        cause = "The headers Host and X-Forwarded-Proto, -Host and -Prefix do not make a URL."
        raise CallboardError("bad_request", f"{cause} Correct them at the proxy.")
    return url


def card_response(request: Request) -> Response:
    state = request.app.state
    card = _card(state.tasks.deployment.name, state.skills, f"{base_url(request)}/a2a")
    # Private, so that no shared cache gives one caller the address that another asked for.
    headers = {"ETag": f'"{digest(card)}"', "Cache-Control": "private, max-age=300"}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(msgspec.json.encode(card), 200, headers, JSON)


def _card(team: str, flows: Mapping[str, ExposedFlow], url: str) -> Json:
    skills, schemas = [*map(_skill, flows.values())], {n: _schemas(f) for n, f in flows.items()}
    bearer = a2a.HTTPAuthSecurityScheme(scheme="Bearer", description="A token of the team's.")
    card = a2a.AgentCard(
        name=team,
        description=" ".join(dict.fromkeys(skill.description for skill in skills)),
        version=digest([MessageToDict(skill) for skill in skills], schemas)[:12],
        supported_interfaces=[
            a2a.AgentInterface(
                url=url, protocol_binding=binding.value, protocol_version=PROTOCOL_VERSION_1_0
            )
            for binding in (TransportProtocol.JSONRPC, TransportProtocol.HTTP_JSON)
        ],
        capabilities=a2a.AgentCapabilities(
            streaming=True,
            push_notifications=False,
            extensions=[a2a.AgentExtension(uri=EXTENSION, description=_CONVENTIONS)],
        ),
        security_schemes={"token": a2a.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[a2a.SecurityRequirement(schemes={"token": a2a.StringList()})],
        default_input_modes=skills[0].input_modes,
        default_output_modes=skills[0].output_modes,
        skills=skills,
    )
    written = MessageToDict(card)
    written["capabilities"]["extensions"][0]["params"] = {"skills": schemas}
    return written


def _skill(flow: ExposedFlow) -> a2a.AgentSkill:
    takes_files = flow.takes_text or "files" in flow.input_schema.get("properties", ())
    return a2a.AgentSkill(
        id=flow.name,
        name=flow.name,
        description=flow.description,
        tags=[flow.name],
        input_modes=[TEXT] * flow.takes_text + [JSON] + [ANY_FILE] * takes_files,
        output_modes=[JSON, ANY_FILE] if flow.output_schema else [TEXT, JSON, ANY_FILE],
    )


def _schemas(flow: ExposedFlow) -> Json:
    output = {"outputSchema": flow.output_schema} if flow.output_schema else {}
    return {"inputSchema": flow.input_schema, **output}
