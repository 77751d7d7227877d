"""The references and files that one run of a tool or function can read and make."""

from collections.abc import Iterable
from typing import Any

import msgspec

from callboard.actors.runtime.signed_bus import SignedBus
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.files import File, Files, blob_of, file_in_blob, with_files
from callboard.contracts.packing import encode
from callboard.contracts.values import REF, as_text, blob_name

FOOTER_CHARACTERS = 32
"""Room for the line that numbers a page."""


class TaskRefs:
    def __init__(self, signed: SignedBus, task: str, given: frozenset[str]) -> None:
        self._signed, self._task = signed, task
        self._given = set(given)
        self._loaded: dict[str, File] = {}
        self.made: dict[str, bytes] = {}
        """The new blobs, which are stored with the entry that records the outcome."""

    def allow(self, refs: frozenset[str]) -> None:
        self._given |= refs

    async def open(self, ref: str) -> Any:
        if ref not in self._given:
            raise ToolError(
                f"{ref[:64]!r} is not a reference that you were given.", code="unknown_ref"
            )
        name = ref.removeprefix("ref:")
        try:
            data = self.made.get(name) or await self._signed.get_blob(self._task, name)
        except CallboardError as error:
            if error.code != "bad_blob":
                raise
            raise ToolError(f"{ref} is not stored with this task.", code="unknown_ref") from None
        self._given.update(REF.findall(data.decode()))
        return msgspec.json.decode(data)

    async def keep(self, value: Any) -> str:
        data = encode((files := Files()).take_from(value, "The value for a reference"))
        if files.blobs:
            message = (
                "A reference cannot hold a File. Pass the File itself: it is stored only once."
            )
            raise CallboardError("bad_file", message)
        self.made[name := blob_name(data)] = data
        self._given.add(ref := f"ref:{name}")
        return ref

    @property
    def made_refs(self) -> tuple[str, ...]:
        return tuple(f"ref:{name}" for name in self.made)

    async def load(self, files: Iterable[Json]) -> None:
        """Read these stored files, which the function was given, for `with_files`."""
        for ref in {file["ref"] for file in files} - self._loaded.keys():
            blob = self.made.get(name := blob_of(ref)) or await self._signed.get_blob(
                self._task, name
            )
            if file := file_in_blob(blob):
                self._loaded[ref] = file

    def with_files(self, value: Any) -> Any:
        """Put each loaded file in the place of its stored form. Changes objects in place."""
        return with_files(value, self._loaded)

    async def page(self, ref: str, page: int, characters: int) -> str:
        text = as_text(await self.open(ref))
        pages = max(1, -(-len(text) // characters))
        if page > pages:
            raise ToolError(f"{ref} has only {pages} pages.", code="bad_arguments")
        part = text[(page - 1) * characters : page * characters]
        return part if pages == 1 else f"{part}\n[Page {page} of {pages}.]"
