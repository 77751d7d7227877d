"""A person's keyboard, with line editing. What was typed is remembered only in memory.

The terminal stays in raw mode for the whole chat. So keys pressed during a turn do not garble its
answer, and Ctrl-C is a key and not a signal, which would also reach tools' child processes.
"""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.document import Document
from prompt_toolkit.input import Input, create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from callboard._cli import terminal
from callboard._cli.chat_input import CtrlCError

PROMPT = "you>"


@contextmanager
def open_keyboard() -> Iterator["Keyboard"]:
    keys = create_input(sys.stdin)
    with create_app_session(keys, create_output(sys.stderr)), keys.raw_mode():
        yield Keyboard(keys)


class Keyboard:
    is_person = True

    def __init__(self, keys: Input) -> None:
        self._keys = keys
        self._messages, self._answers = _prompt_session(), _prompt_session()
        self._draft = Document()
        self._typed_ahead: list[KeyPress] = []

    async def message(self) -> str:
        store_typeahead(self._keys, [*self._typed_ahead, *get_typeahead(self._keys)])
        self._typed_ahead, draft, self._draft = [], self._draft, Document()
        try:
            return await _read(self._messages, PROMPT, draft)
        except asyncio.CancelledError:
            self._draft = self._messages.default_buffer.document
            raise

    async def answer(self, prompt: str) -> str:
        return await _read(self._answers, prompt, Document())

    async def ctrl_c(self) -> None:
        pressed = asyncio.Event()

        def sort(presses: list[KeyPress]) -> None:
            for press in presses:
                if press.key == Keys.ControlC:
                    self._typed_ahead.clear()
                    pressed.set()
                else:
                    self._typed_ahead.append(press)

        sort(get_typeahead(self._keys))
        with self._keys.attach(lambda: sort(self._keys.read_keys())):
            await pressed.wait()

    def set_aside_keys(self) -> None:
        self._typed_ahead += get_typeahead(self._keys)
        while presses := self._keys.read_keys():
            self._typed_ahead += presses


def _prompt_session() -> PromptSession[str]:
    # The prompt is erased, so that news can take its place. `_read` prints what was entered.
    return PromptSession(erase_when_done=True, interrupt_exception=CtrlCError)


async def _read(session: PromptSession[str], prompt: str, draft: Document) -> str:
    typed = await session.prompt_async(
        [("bold ansicyan", f"{prompt} ")],
        default=draft,
        handle_sigint=False,
        set_exception_handler=False,
    )
    if not terminal.err_console().is_dumb_terminal:
        terminal.say((f"{prompt} ", "bold cyan"), typed)
    return typed
