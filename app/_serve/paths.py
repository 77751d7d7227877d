"""Names as segments of a URL's path.

Clients resolve `.` and `..` in a path, and browsers do so even if they are percent-encoded. So
those two are written after a `$`, which in any other name is encoded.
"""

from urllib.parse import quote, unquote


def task_path(id: str) -> str:
    return "/v1/tasks/" + (f"${id}" if id in (".", "..") else quote(id, safe=""))


def name_in(segment: str) -> str:
    return segment[1:] if segment in ("$.", "$..") else unquote(segment)
