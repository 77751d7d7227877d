"""How the console's data is sent: never cached, and never taken for a page."""

from fastapi import Response

from callboard._serve.errors import json_response

DATA_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def data_response(value: object) -> Response:
    return json_response(value, headers=DATA_HEADERS)
