"""`callboard chat`: a session's turns, typed at a terminal or read from a pipe.

One loop does all the reading and printing. It shows one turn at a time, until that ends or is left
waiting. A turn that is left goes on in the background, and when it has news, the loop puts the
prompt aside and shows it again. So nothing is ever printed into the middle of something else.
"""

import asyncio
import os
import re
import secrets
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from callboard import _words as words
from callboard._batch.attachments import with_attachments
from callboard._cli import terminal
from callboard._cli.asking import until_decided
from callboard._cli.chat_input import CtrlCError, Source, open_source
from callboard._cli.chat_screen import Screen
from callboard._cli.chat_turns import Turn, Turns
from callboard._cli.chat_view import TurnView, recap
from callboard._cli.exits import OK, exit_code
from callboard._cli.inputs import TaskOptions
from callboard._cli.options import DEFAULTS, Shared
from callboard._cli.stopping import run_until_stopped
from callboard._hosting.deployment import Deployment
from callboard._hosting.runs import Runs
from callboard._tasks.service import TaskService
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import File, Files
from callboard.contracts.status import ENDED, Question, Result
from callboard.contracts.usage import Usage

RECAP_TURNS = 3
COMMANDS = {
    "/attach PATH": "Send this file with the next message",
    "/decide": "Be asked again what was left for later",
    "/cancel": "Cancel the turns that are unfinished",
    "/help": "Show this. To send a message that looks like a command, start it with a space",
    "/quit": "Leave, as Ctrl-D does",
}
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)


def chat(
    *,
    session: str | None = None,
    flow: str = "main",
    attach: list[Path] | None = None,
    metadata: str | None = None,
    tenant: str | None = None,
    budget: str | None = None,
    shared: Shared = DEFAULTS,
) -> int:
    """Talk with the team, with every actor in this process. Through a pipe, each line is a turn.

    Parameters
    ----------
    session
        The conversation to start or take up again. By default, a new one.
    flow
        The flow that each turn runs.
    attach
        A file for the first message. Repeatable. On a terminal, /attach adds one to any message.
    metadata
        A JSON object for tools and function agents. No model sees it.
    tenant
        Whose conversation this is.
    budget
        For each turn. JSON, such as {"tokens": 20000, "usd": 0.5}.
    """
    options = TaskOptions(
        session=f"chat-{secrets.token_hex(4)}" if session is None else session,
        flow=flow,
        attach=attach,
        metadata=metadata,
        tenant=tenant,
        budget=budget,
        if_busy="overtake",
    )
    team = shared.load()
    # Find mistakes now, before a model is loaded or a message typed.
    team.plan_of(flow)
    options.request("", None).request(Files(), team.tenant())
    talk = _Chat(team, options, shared)
    return run_until_stopped(talk.run(), talk.how_to_return)


class _Chat:
    def __init__(self, team: Deployment, options: TaskOptions, shared: Shared) -> None:
        self._team, self._options, self._shared = team, options, shared
        self._screen = Screen(shows_answers=terminal.out_is_terminal() and not shared.json)
        self._attached: list[File] = options.files()
        self._views: dict[Turn, TurnView] = {}
        """The turns whose end has not been shown."""
        self._left_open: set[str] = set()
        self._last_shown: Turn | None = None
        self._spent = Usage()
        self._has_failed = False

    def how_to_return(self) -> str:
        options = self._options
        given = [f"--session={options.session}"]
        given += [f"--flow={options.flow}"] * (options.flow != "main")
        for name in ("tenant", "metadata", "budget"):
            given += [f"--{name}={value}"] if (value := getattr(options, name)) else []
        return f"To carry on: {self._shared.command('chat')} {shlex.join(given)}"

    async def run(self) -> int:
        runs = Runs()
        async with (
            TaskService.over(self._team, self._team.start(runs=runs)) as self._tasks,
            Turns.of(self._tasks, runs, self._options.request("", None)) as self._turns,
        ):
            with open_source() as source, suppress(EOFError):
                await self._converse(source)
        unfinished = [turn for turn in self._views if not turn.has_ended]
        spent = sum((view.usage for view in self._views.values()), self._spent)
        terminal.say((f"In all: {words.usage(spent)}", "dim"))
        if unfinished:
            terminal.say((f"Unfinished: {words.count(len(unfinished), 'turn')}", "yellow"))
        terminal.say(self.how_to_return())
        if source.is_person:
            return OK
        return exit_code(*["failed"] * self._has_failed, *["waiting"] * len(unfinished))

    async def _converse(self, source: Source) -> None:
        self._source = source
        self._greet()
        for input, result in await self._turns.latest_ended(RECAP_TURNS):
            recap(input, result, self._screen)
        for turn in await self._turns.take_up_unfinished():
            self._views[turn] = TurnView(turn.input, self._screen, self._shared)
        for turn in list(self._views):
            await self._show(turn)
        while True:
            while with_news := [turn for turn in self._views if turn.has_news]:
                await self._show(with_news[0])
            try:
                is_news, line = await first_of(source.message(), self._any_news())
                if not is_news:
                    await self._take(line)
            except CtrlCError:
                self._screen.line(("No turn is running. Ctrl-D leaves.", "dim"))
            except CallboardError as error:
                self._report(error)

    def _greet(self) -> None:
        team, options, line = self._team, self._options, self._screen.line
        line((team.name, "bold"), f", session {words.name(options.session or '')}")
        if self._source.is_person:
            line(("Ctrl-C cancels a turn, Ctrl-D leaves, and /help lists the commands.", "dim"))
        plan, definition = team.plan_of(options.flow), team.definition
        if not plan.reads_history:
            terminal.warn(
                f"No agent of the flow {options.flow!r} has `history`, so none remembers earlier "
                "messages. Give one `history: {turns: 10, tools: true}`."
            )
        models = [name for name in map(definition.needed_model_of, plan.agents) if name]
        streams = any(definition.spec.models[name].stream for name in models)
        if models and not streams and self._screen.shows_answers:
            line(("To see answers as they are written, give the model `stream: true`.", "dim"))

    async def _any_news(self) -> None:
        await first_of(asyncio.Event().wait(), *(turn.news() for turn in self._views))

    async def _take(self, line: str) -> None:
        # A pipe's lines may be anybody's text, so they are never commands.
        if self._source.is_person and (command := _COMMAND.fullmatch(line.rstrip())):
            await self._obey(command[1], command[2] or "")
        elif line.strip() or (self._attached and self._source.is_person):
            input, self._attached = with_attachments(line.strip(), self._attached), []
            self._last_shown = turn = await self._turns.submit(self._options.request(input, None))
            self._views[turn] = TurnView(turn.input, self._screen, self._shared)
            await self._show(turn)

    async def _obey(self, command: str, rest: str) -> None:
        line = self._screen.line
        match command:
            case "/attach" if rest:
                [file] = replace(self._options, attach=[_path_in(rest)]).files()
                self._attached.append(file)
                what = f"{words.brief(file.name)} ({words.size(len(file.data))})"
                line((f"  {what} goes with your next message.", "dim"))
            case "/decide" | "/cancel" if not self._views:
                line(("  No turn is unfinished.", "dim"))
            case "/decide":
                self._left_open.clear()
                for turn in list(self._views):
                    await self._show(turn)
            case "/cancel":
                for turn in self._views:
                    await turn.cancel()
                for turn in list(self._views):
                    await self._show(turn)
            case "/quit":
                raise EOFError
            case _:
                for usage, meaning in COMMANDS.items():
                    line((f"  {usage:14}", "cyan"), meaning)

    async def _show(self, turn: Turn) -> None:
        """Show the turn until it ends, or waits for something that is not decided here."""
        view = self._views[turn]
        view.needs_heading, self._last_shown = turn is not self._last_shown, turn
        try:
            while (result := await self._watch(turn, view)) and result.status not in ENDED:
                view.usage = result.usage
                own = [each for each in result.waiting_for if each.task == result.id]
                new = [each for each in own if each.id not in self._left_open]
                if not new and result.status == "waiting":
                    view.waits(result, is_queued=not own)
                    return
                for question in new:
                    if turn.is_open(question) and not await self._ask(turn, view, question):
                        break
        except CallboardError as error:
            self._report(error)
            del self._views[turn]
            return
        if result:
            self._spent += result.usage
            self._has_failed |= result.status != "completed"
            self._views.pop(turn).ends(result)

    async def _watch(self, turn: Turn, view: TurnView) -> Result | None:
        """Return the turn's result when it rests, or None if a second Ctrl-C stops the wait."""

        async def cancel_on_ctrl_c() -> None:
            await self._source.ctrl_c()
            await turn.cancel()
            self._screen.line(("  Cancelling. Ctrl-C again stops waiting for that.", "dim"))
            await self._source.ctrl_c()

        with self._screen.busy():
            resting = turn.rest(view.apply, view.note)
            gave_up, result = await first_of(resting, cancel_on_ctrl_c())
        return None if gave_up else result

    async def _ask(self, turn: Turn, view: TurnView, question: Question) -> bool:
        """Show the question, and ask it if a person is here. Return False if they cancel."""
        view.asks(question)
        if self._source.is_person and not question.signal:
            self._source.set_aside_keys()
            try:
                asking = until_decided(self._tasks, question, self._source.answer)
                is_gone, is_decided = await first_of(asking, turn.closing_of(question))
            except CtrlCError:
                await turn.cancel()
                return False
            if is_gone or is_decided:
                return True
            self._screen.line(("  Left open. You can talk on, or /decide. Anyone else can:", "dim"))
        self._left_open.add(question.id)
        view.leaves_open(question)
        return True

    def _report(self, error: CallboardError) -> None:
        """Show what went wrong with one message or turn. The chat goes on, if its actors do."""
        if self._tasks.actors_failure.done():
            raise error
        self._has_failed = True
        self._screen.line(terminal.mark("failed"), (f"{error.code}: {error.message}", "red"))
        if self._shared.json:
            terminal.out_json({"error": {"code": error.code, "message": error.message}})


def _path_in(typed: str) -> Path:
    """Take a path as it is, or in a shell's quoting, which a terminal gives to a dropped file."""
    if not os.path.lexists(os.path.expanduser(typed)):
        with suppress(ValueError):
            [typed] = shlex.split(typed)
    return Path(os.path.expanduser(typed))
