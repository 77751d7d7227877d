"""The manual's glue for three real frameworks, run by real processes."""

from itertools import product

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.manual import ROOT, blocks
from support.model_server import HANG, ModelServer, calls
from support.processes import Site
from support.receiver import receiving

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]
GLUE = {b.file[:-9]: b.text for b in blocks(ROOT / "docs/guides/frameworks.md") if b.file}
each_framework = pytest.mark.parametrize("framework", GLUE)
BY_CHAT = {
    "agents": ("use_responses=True", "use_responses=False"),
    "pydantic": ("OpenAIResponsesModel", "OpenAIChatModel"),
    "langgraph": ("use_responses_api=True", "use_responses_api=False"),
}
STREAMED = {
    "agents": (
        "await Runner.run(clerk, ticket, context=context, run_config=config)",
        "Runner.run_streamed(clerk, ticket, context=context, run_config=config)\n"
        "    assert [event async for event in result.stream_events()]",
    ),
    "pydantic": (
        "    result = await clerk.run(ticket, ",
        "    async def listen(run, events):\n"
        "        async for _ in events: pass\n"
        "    result = await clerk.run(ticket, event_stream_handler=listen, ",
    ),
    "langgraph": ("**ours,", "**ours, streaming=True,"),
}
TOOLS = '''
def refund(order: str, cents: int) -> str:
    """Pays."""
    with open("payments.txt", "a") as payments:
        print(order, cents, file=payments)
    return "paid"
'''
IN_A_STAGE = """
from callboard.testing import Stage, call

stage = Stage().model("clerk", call("refund", order="17", cents=5), "Done.").tool("refund", "paid")
assert stage.run("17").output == "Done." and stage.calls("refund") == [{"order": "17", "cents": 5}]
raise SystemExit
"""


def edited(text, *edits):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text


def with_a_sync_tool(framework):
    holder = {"agents": "run.context", "pydantic": "run.deps", "langgraph": "context"}[framework]
    call = f'{holder}.call("refund", order=order, cents=cents)'
    edits = ("async def refund", "def refund"), (f"await {call}", f"asyncio.run({call})")
    return "import asyncio\n" + edited(GLUE[framework], *edits)


def clerks_model(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return f"{request['messages'][1]['content']} {last['content']}"
    return calls(("refund", {"order": last["content"], "cents": 500}))


@pytest.fixture
def server():
    with ModelServer(clerks_model) as running:
        yield running


@pytest.fixture
def site(tmp_path, server):
    with Site(tmp_path / "team", server.url) as made:
        made.env = {k: v for k, v in made.env.items() if not k.startswith(("OPENAI", "LANG"))}
        yield made


def write(site, sources, approval=None, **settings):
    (site.folder / "tools.py").write_text(TOOLS)
    for name, source in sources.items():
        (site.folder / f"{name}_glue.py").write_text(source)
    agents = {
        name: {"python": f"{name}_glue.py:run_clerk", "model": "default", "tools": ["refund"]}
        for name in sources
    }
    refund = {"python": "tools.py:refund"} | ({"approval": approval} if approval else {})
    site.write(agents, tools={"refund": refund}, **settings)


def payments(site):
    ledger = site.folder / "payments.txt"
    return ledger.read_text().splitlines() if ledger.exists() else []


@each_framework
def test_the_glue_is_at_most_ten_lines(framework):
    lines = [line for line in GLUE[framework].splitlines() if line]
    assert len([line for line in lines if not line.startswith(("#", "from "))]) <= 10


@each_framework
def test_killed_after_paying_it_buys_no_answer_again_and_pays_once(framework, site, server, bus):
    server.script = lambda request: HANG if len(server.requests) == 2 else clerks_model(request)
    write(site, {"clerk": GLUE[framework]})
    run = ("run", "17", "--id", "one", "--json", "--bus", bus)
    first = site.start(*run)
    server.wait_for(2, timeout=90)
    first.kill()

    result = site.start(*run).result()

    assert (result["output"], result["degraded"], payments(site)) == ("17 paid", [], ["17 500"])
    assert [r["messages"][-1]["role"] for r in server.requests] == ["user", "tool", "tool"]


@each_framework
def test_a_budget_stops_it(framework, site, server):
    orders = iter(range(100))
    server.script = lambda _: calls(("refund", {"order": str(next(orders)), "cents": 1}))
    write(site, {"clerk": GLUE[framework]}, budget={"tokens": 1100})

    result = site.start("run", "17", "--json").result(exit_code=1)

    usage = result["usage"]
    assert result["error"]["code"] == "budget_exhausted"
    assert usage["input_tokens"] + usage["output_tokens"] <= 1100
    assert usage["model_calls"] == len(server.requests) == len(payments(site)) > 0


@each_framework
@pytest.mark.parametrize("source", [GLUE.get, with_a_sync_tool], ids=["async", "sync"])
def test_its_tool_waits_for_approval_with_no_process(framework, source, site, server):
    write(site, {"clerk": source(framework)}, approval="human")
    run = ("run", "17", "--id", "one", "--json")
    (question,) = site.start(*run).result(exit_code=3)["waiting_for"]
    assert payments(site) == []

    assert site.start("approve", question["id"]).wait() == 0
    result = site.start(*run).result()

    assert (result["output"], result["degraded"], payments(site)) == ("17 paid", [], ["17 500"])
    assert len(server.requests) == 2


@each_framework
def test_it_runs_in_a_stage(framework, site):
    write(site, {"clerk": GLUE[framework]})
    process = site.start(prelude=IN_A_STAGE)
    assert process.wait() == 0, process.stderr


def test_the_three_are_one_team_in_one_trace_by_either_api_streamed_or_not(site):
    sources = {
        f"{name}_{chat}_{streamed}": edited(
            GLUE[name], *[BY_CHAT[name]] * chat, *[STREAMED[name]] * streamed
        )
        for name, chat, streamed in product(GLUE, (0, 1), (0, 1))
    }
    write(site, sources)
    with receiving() as collector:
        site.env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = collector.url
        result = site.start("run", "17", "--json").result()

    assert (result["output"], result["degraded"]) == ("17" + " paid" * 12, [])
    assert len(payments(site)) == 12
    exports = [ExportTraceServiceRequest.FromString(post.body) for post in collector.posts]
    scopes = [scope for each in exports for r in each.resource_spans for scope in r.scope_spans]
    spans = [span for scope in scopes for span in scope.spans]
    assert len({span.trace_id for span in spans}) == 1
    agents = {span.span_id: span.name for span in spans}
    askers = [agents[span.parent_span_id] for span in spans if span.name == "chat scripted"]
    assert sorted(askers) == sorted([f"invoke_agent {name}" for name in sources] * 2)
