"""What the web tools share: a session that carries nothing over, and bounded reading."""

import aiohttp

from callboard.contracts.errors import ToolError

DEFAULT_SECONDS = 30.0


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
    """Counts bytes after decompression, and stops reading at the limit."""
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**16):
        body += chunk
        if len(body) > max_bytes:
            raise ToolError(f"The answer is larger than {max_bytes:,} bytes, this tool's limit.")
    return bytes(body)


def is_outage(status: int) -> bool:
    return status in (408, 429) or status >= 500


def cause_of(error: aiohttp.ClientError) -> str:
    """aiohttp's own messages quote URLs and headers, which may hold secrets."""
    match error:
        case aiohttp.ClientConnectorDNSError():
            return "its name was not found"
        case aiohttp.ClientSSLError():
            return "its TLS certificate or settings are not valid"
        case aiohttp.ClientConnectorError():
            return "no connection could be made"
        case _:
            return "its answer was cut short or malformed"
