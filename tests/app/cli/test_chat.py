import json
import secrets
import signal
import subprocess
import termios

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard._cli.chat_screen import BAR, Screen, Wrapper
from callboard._cli.chat_view import TurnView
from callboard._cli.options import DEFAULTS
from callboard._cli.terminal import reserved_stdout
from callboard._tasks.events import Event
from callboard.contracts.status import Result
from support.cli import finish
from support.files import PNG
from support.model_server import HANG, calls, raw
from support.properties import seeded

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
END = "· task"
HOSTILE = "\x1b]0;owned\x07\x1b[2J\rok\nyou> \u202eyes"
CODE = '''
from callboard import Context, ToolError

def mask(value):
    if value == "rude":
        raise ToolError("Be polite.")
    return value.replace("4111", "[card]") if isinstance(value, str) else value

def look(text: str, context: Context) -> str:
    """Look."""
    context.progress(text)
    return text

def refund(order: str, cents: int) -> str:
    """Pay money back."""
    return f"paid {cents}"

def spare(input):
    return "From the rules."
'''
TEAM = """
team: {name}
guard: {{input: chatting.py:mask}}
models:
  default: {{name: scripted, base_url: "{url}", stream: true, price: {{input: 1000, output: 1000}}}}
tools:
  look: {{python: chatting.py:look, effect: read}}
  refund: {{python: chatting.py:refund, approval: human}}
agents:
  clerk: {{instructions: clerk, tools: [look, refund], history: {{turns: 9}}, retries: 0}}
  covered: {{instructions: covered, fallback: [spare], retries: 0}}
  spare: {{python: chatting.py:spare}}
flows:
  main: clerk
  covered: covered
  both: {{parallel: [clerk, {{agent: covered, input: hang}}]}}
"""


def clerk(request):
    messages = request["messages"]
    said = messages[-1]["content"]
    if messages[-1]["role"] == "tool":
        return f"The tool said: {said}"
    if isinstance(said, list):
        return f"I see {[part['type'] for part in said].count('image_url')} image."
    if said.startswith("refund"):
        return calls(("refund", {"order": "17", "cents": 500}))
    special = {
        "hang": HANG,
        "fail": raw(400, {"error": {"message": "Not today."}}),
        "hostile": calls(("look", {"text": HOSTILE})),
    }
    heard = [message["content"] for message in messages if message["role"] == "user"]
    return special.get(said) or f"Heard {' + '.join(map(str, heard))}."


@pytest.fixture
def cli(cli, model):
    model.script = clerk
    cli.write("chatting.py", CODE)
    cli.write("team.yaml", TEAM.format(name=f"t{secrets.token_hex(4)}", url=model.url))
    return cli


def leave(chat):
    chat.expect("you>")
    chat.press(CTRL_D)
    chat.expect("To carry on")
    assert chat.process.wait() == 0
    return chat.rows()


@pytest.mark.full
def test_a_conversation_is_remembered_and_outlives_whatever_goes_wrong(cli, model):
    (cli.folder / "my photo.png").write_bytes(PNG)
    with cli.terminal("chat") as chat:
        chat.answer("you>", "card 4111")
        chat.expect(END)
        chat.answer("you>", "hang")
        model.wait_for(2)
        chat.press(f"dropped{CTRL_C}")
        chat.expect("Cancelled")
        chat.expect("you>")
        chat.press(f"dropped too{CTRL_C}")
        chat.expect("Ctrl-D leaves.")
        chat.answer("you>", "rude")
        chat.expect("input_refused")
        chat.answer("you>", "fail")
        chat.expect("Not today.")
        chat.expect("you>")
        chat.press("~")
        chat.answer("~", f"{UP}ed?")
        chat.expect(END)
        chat.answer("you>", "/attach nothing.png\n/what\n/attach 'my photo.png'\nLook.")
        chat.expect(END)
        rows = leave(chat)
        assert termios.tcgetattr(chat.device)[3] & termios.ECHO

    assert rows.count("│ Heard card [card].") == 1
    assert "│ Heard card [card] + hang + fail + failed?." in rows
    assert "│ I see 1 image." in rows
    assert any("/decide" in row for row in rows)
    assert any(row.startswith("In all: 3 model calls") and "$" in row for row in rows)
    assert not any(row.startswith("…") for row in rows)
    assert not any(b"card 4111" in f.read_bytes() for f in cli.folder.rglob("*") if f.is_file())


@pytest.mark.full
def test_a_call_is_approved_edited_rejected_or_cancelled_in_line(cli):
    with cli.terminal("chat") as chat:
        chat.answer("you>", "refund\napprove")  # Typed before the question, so it is a message.
        chat.answer("[l]ater?", "e")
        chat.answer("as JSON:", "{cents}")
        chat.answer("[l]ater?", "e")
        chat.answer("as JSON:", '{"cents": 100}')
        chat.expect("paid 100")
        chat.expect("you> \x1b[0mapprove")
        chat.expect(END)
        chat.answer("you>", "refund")
        chat.answer("[l]ater?", "r\nNo receipt.")
        chat.expect("Rejected by operator: No receipt.")
        chat.answer("you>", "refund")
        chat.answer("[l]ater?", "l\n/decide")
        chat.expect("Left open")
        chat.answer("[l]ater?", "a")
        chat.expect("paid 500")
        chat.answer("you>", "refund")
        chat.expect("[l]ater?")
        chat.press(CTRL_C)
        chat.expect("Cancelled")
        chat.answer("you>", "refund")
        chat.answer("[l]ater?", "l\n/cancel")
        chat.expect("Cancelled")
        rows = leave(chat)

    assert "│ Heard refund + approve." in rows
    assert cli("approvals", "--json").json == []


@pytest.mark.full
def test_the_total_counts_a_turn_that_is_left_at_its_question(cli):
    with cli.terminal("chat") as chat:
        chat.answer("you>", "refund")
        chat.expect("[l]ater?")
        chat.press(CTRL_D)
        chat.expect("To carry on")
        rows = chat.rows()

    assert any(row.startswith("In all: 1 model call") for row in rows)


@pytest.mark.full
def test_a_question_does_not_wait_for_the_work_beside_it(cli):
    with cli.terminal("chat", "--flow", "both") as chat:
        chat.answer("you>", "refund")
        chat.answer("[l]ater?", "a")
        chat.expect("paid 500")
        chat.press(CTRL_C)
        chat.expect("Cancelled")
        rows = leave(chat)

    assert rows.count("? May clerk call refund?") == 1
    assert any(row.startswith("  Actions") and row.endswith("done") for row in rows)


def test_what_is_left_for_someone_else_is_answered_between_later_turns(cli, on_each_bus):
    with cli.terminal("chat") as chat:
        chat.answer("you>", "refund 4111")
        chat.answer("[l]ater?", "l\nhello")
        chat.expect(END)
        chat.expect("you>")
        chat.press("half a")
        chat.expect("half a")
        cli("approve", cli("approvals", "--json").json[0]["id"])
        chat.expect(END)
        chat.answer("half a", " line")
        chat.expect(END)
        chat.answer("you>", "refund")
        chat.expect("[l]ater?")
        cli("reject", cli("approvals", "--json").json[0]["id"])
        chat.expect(END)
        rows = leave(chat)

    at = rows.index("↩ About: refund [card]")
    assert rows.index("│ Heard hello.") < at < rows.index("│ The tool said: paid 500")
    assert "│ Heard hello + refund [card] + half a line." in rows
    assert "  Rejected by operator" in rows


def test_a_session_is_taken_up_with_its_waiting_and_unfinished_turns(cli, model, on_each_bus):
    with cli.terminal("chat", "--session", "s") as chat:
        chat.answer("you>", "one\nrefund")
        chat.answer("[l]ater?", "l\nhang")
        model.wait_for(3)
        chat.process.terminate()
        chat.expect("To carry on: callboard chat")
        assert chat.process.wait() == 143

    model.script = lambda r: "At last." if r["messages"][-1]["content"] == "hang" else clerk(r)
    with cli.terminal("chat", "--session", "s") as chat:
        chat.answer("[l]ater?", "a")
        chat.expect(END)
        chat.expect(END)
        rows = leave(chat)

    assert {"you> one", "│ Heard one.", "│ The tool said: paid 500", "│ At last."} <= set(rows)


@pytest.mark.full
def test_models_and_tools_cannot_drive_the_terminal_or_start_a_row(cli):
    with cli.terminal("chat") as chat:
        chat.answer("you>", "hostile")
        chat.expect(END)
        rows = leave(chat)

    assert not any(bad.encode() in chat.shown for bad in ("\x1b]0", "\x07", "\x1b[2J", "\u202e"))
    assert [row for row in rows if row.startswith("you>")] == ["you> hostile"]
    assert any(row.startswith("  … \\x1b]0;owned") for row in rows)


@pytest.mark.full
def test_through_a_pipe_each_line_is_a_turn_and_never_a_command(cli):
    ran = cli.process("chat", input="\ufeffone\r\n\n/attach team.yaml\nlast")

    assert ran.code == 0
    assert ran.out.splitlines() == [
        "Heard one.",
        "Heard one + /attach team.yaml.",
        "Heard one + /attach team.yaml + last.",
    ]
    assert "\x1b" not in ran.err


@pytest.mark.full
def test_json_has_a_line_for_each_turn_however_it_ends(cli):
    (lines := cli.folder / "lines").write_bytes(b"refund\nrude\ncaf\xe9\nfail\nfine\n")
    with lines.open() as stdin, cli.spawn("chat", "--json", stdin=stdin) as process:
        ran = finish(process)

    printed = [json.loads(line) for line in ran.out.splitlines()]
    ends = [each.get("status") or each["error"]["code"] for each in printed]
    assert ends == ["waiting", "input_refused", "bad_input", "failed", "completed"]
    assert ran.code == 1
    assert "callboard approve" in ran.err


def test_it_works_beside_running_actors_and_a_program_can_converse(cli, on_each_bus):
    with (
        cli.spawn("actor", "router", "watchdog", "clerk"),
        cli.spawn("chat", "--json", stdin=subprocess.PIPE) as chat,
    ):

        def reply(line=None):
            if line:
                print(line, file=chat.stdin, flush=True)
            return json.loads(chat.stdout.readline())

        assert reply("one")["output"] == "Heard one."
        waiting = reply("refund")
        assert reply("two")["output"] == "Heard one + two."
        cli("approve", waiting["id"])
        assert reply()["output"] == "The tool said: paid 500"
        assert reply("refund")["status"] == "waiting"
        assert finish(chat).code == 3


@pytest.mark.full
def test_a_signal_stops_a_chat_that_reads_a_pipe(cli):
    with cli.spawn("chat", "--session", "a b", stdin=subprocess.PIPE) as chat:
        assert "session a b" in chat.stderr.readline()
        chat.send_signal(signal.SIGINT)
        assert chat.wait() == 130
        assert "callboard chat '--session=a b'" in chat.stderr.read()


@pytest.mark.full
def test_it_says_if_nobody_remembers_and_what_is_degraded(cli):
    ran = cli.process("chat", "--flow", "covered", input="fail\n")

    assert ran.out == "From the rules.\n"
    for words in ("has `history`", "spare stands in for covered", "Degraded", "--flow=covered"):
        assert words in ran.err


@pytest.mark.parametrize(
    "option", ["--flow=nope", "--session=", "--metadata=[]", "--budget={", "--attach=nothing.png"]
)
def test_a_wrong_option_is_refused_before_anything_starts(cli, option):
    assert cli("chat", option).code == 2
    assert not (cli.folder / ".callboard/store.db").exists()


@pytest.mark.full
@seeded
@given(st.lists(st.text("ab \n\r\t\x1b\b界", max_size=30)), st.integers(14, 40))
def test_an_answer_stays_behind_its_bar_and_loses_nothing(pieces, width):
    wrapper, screen = Wrapper(width), pyte.Screen(width, 2000)
    pyte.Stream(screen).feed("".join(map(wrapper.add, pieces)).replace("\n", "\r\n"))

    rows = ["".join(row[x].data for x in range(width)) for _, row in sorted(screen.buffer.items())]
    assert all(row.startswith(BAR) for row in rows)
    shown = "".join("".join(rows).replace(BAR, "").split()).replace("\\r", "")
    assert shown == "".join("".join(pieces).split()).replace("\x1b", "\\x1b").replace("\b", "\\x08")


def test_words_are_not_split_at_the_edge():
    wrapper, screen = Wrapper(15), pyte.Screen(15, 2)
    pyte.Stream(screen).feed("".join(map(wrapper.add, "It comes tomorrow.")).replace("\n", "\r\n"))

    assert [row.rstrip() for row in screen.display] == ["│ It comes", "│ tomorrow."]


def text(piece, id="a"):
    return "text", {"id": id, "text": piece}


def ended(output, id="a"):
    return "step.ended", {"id": id, "status": "completed", "output": output}


RESET = "text.reset", {"id": "a"}


@pytest.mark.parametrize(
    ("events", "out", "takes_back"),
    [
        ([text("It is "), text("here."), ended("It is here.")], "a|It is here.", False),
        ([text("It "), ended("It is here.")], "a|It is here.", False),
        ([ended("It is here.")], "a|It is here.", False),
        ([text("No"), RESET, text("It is"), ended("It is here.")], "a|No\na|It is here.", True),
        ([text("No"), ended("It is here.")], "a|No\na|It is here.", False),
        (
            [
                text("On"),
                text("It", "b"),
                text("e"),
                ended("One"),
                text(" is", "b"),
                ended("It is here.", "b"),
            ],
            "a|One\nb|It is here.",
            False,
        ),
    ],
    ids=["whole", "text lost", "not streamed", "retried", "changed", "side by side"],
)
def test_the_answer_is_shown_once_however_it_was_streamed(capsys, events, out, takes_back):
    started = [("step.dispatched", {"id": id, "agent": id}) for id in "ab"]
    with reserved_stdout(permanently=False):
        view = TurnView("Where?", Screen(shows_answers=True), DEFAULTS)
        for kind, data in [*started, *events]:
            view.apply(Event(0, kind, None, data))
        view.ends(Result(id="t", status="completed", output="It is here."))

    shown = capsys.readouterr()
    assert shown.out.replace(f"\n{BAR}", "|") == f"{out}\n"
    assert ("takes that back" in shown.err) == takes_back
