"""What the web tools share: a stateless HTTP session, and reading with a size limit."""

import aiohttp

from callboard.contracts.errors import ToolError


def new_session(connector: aiohttp.TCPConnector | None = None) -> aiohttp.ClientSession:
    """No cookies, proxy variables or .netrc. Time is limited by the caller."""
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        timeout=aiohttp.ClientTimeout(),
        headers={"User-Agent": "callboard"},
    )


async def read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    """Read the body, and raise as soon as its decompressed size passes the limit."""
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**16):
        body += chunk
        if len(body) > max_bytes:
            raise ToolError(f"The answer is larger than {max_bytes:,} bytes, this tool's limit.")
    return bytes(body)


def is_outage(status: int) -> bool:
    return status in (408, 429) or status >= 500


def cause_of(error: aiohttp.ClientError) -> str:
    """Describe the error without aiohttp's message, which may quote a secret URL or header."""
    match error:
        case aiohttp.ClientConnectorDNSError():
            return "its name was not found"
        case aiohttp.ClientSSLError():
            return "its TLS certificate or settings are not valid"
        case aiohttp.ClientConnectorError():
            return "no connection could be made"
        case _:
            return "its answer was cut short or malformed"
