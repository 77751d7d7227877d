"""Reads an exported record from a user's file."""

from pathlib import Path

from callboard.actors.text_files import BadFileError, TooLargeError, read_utf8
from callboard.contracts.entries import SealedRecord
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Roster
from callboard.observability.record import parse_record

MAX_RECORD_MIB = 1024


def read_record_file(path: Path) -> tuple[SealedRecord, Roster]:
    try:
        text = read_utf8(path, MAX_RECORD_MIB)
    except TooLargeError:
        message = f"{path} is over the limit of 1 GiB for a record. Verify the task by its id."
        raise CallboardError("too_large", message) from None
    except BadFileError as error:
        cure = "A record is what `callboard export ID --format record` prints."
        raise CallboardError("bad_record", f"{error.about(path)} {cure}") from None
    return parse_record(text, str(path))
