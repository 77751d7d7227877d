"""The function agents of the team that the TCK calls."""

from callboard import Context, File


def note(_: object) -> File:
    return File(b"A note.", "text/plain", "output.txt")


def archive(_: object) -> File:
    return File(b"line\n" * 2**21, "text/plain", "output.txt")


async def asker(_: object, context: Context) -> str:
    while "history message" in await context.call("ask_human", question="Anything else?"):
        pass
    return "Hello from TCK"
