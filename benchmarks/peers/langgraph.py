"""LangGraph on SQLite with `durability="sync"`: a node for each agent, a thread for each run."""

import operator
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks.harness import Peer, Setup, main
from benchmarks.peers import model_client
from benchmarks.workloads import agent_names, lookup, messages, parse, prompt, tool_key, tool_result


class Latest(TypedDict):
    items: list[Any]


class Appended(TypedDict):
    items: Annotated[list[Any], operator.add]


def agent(name: str, skip: int = 0) -> Any:
    async def node(state: Any) -> dict[str, Any]:
        return {"items": [await model_client.ask(name, state["items"][skip:])]}

    return node


async def think(state: Any) -> dict[str, Any]:
    return {"items": [await model_client.think(state["items"])]}


async def tool(state: Any) -> dict[str, Any]:
    reply = state["items"][-1]
    return {"items": [tool_result(reply, await lookup(tool_key(reply)))]}


async def after_think(state: Any) -> str:
    return "tool" if state["items"][-1].get("tool_calls") else END


def build(workload: str) -> Any:
    kind, names = parse(workload)[0], agent_names(workload)
    graph = StateGraph(Latest if kind == "chain" else Appended)
    if kind == "tool":
        graph.add_node(think).add_node(tool).add_edge(START, "think").add_edge("tool", "think")
        graph.add_conditional_edges("think", after_think, ["tool", END])
    elif kind == "fan":
        for name in names[:-1]:
            graph.add_node(name, agent(name)).add_edge(START, name)
        graph.add_node(names[-1], agent(names[-1], skip=1)).add_edge(names[:-1], names[-1])
    else:
        graph.add_sequence([(name, agent(name)) for name in names]).add_edge(START, names[0])
    return graph


@asynccontextmanager
async def open_peer(setup: Setup) -> AsyncIterator[Peer]:
    has_tool = parse(setup.workload)[0] == "tool"
    opening = AsyncSqliteSaver.from_conn_string(str(setup.database))
    async with model_client.client(), opening as saver:
        await saver.setup()
        graph = build(setup.workload).compile(checkpointer=saver)

        async def invoke(id: str, state: Any) -> str:
            config = {"configurable": {"thread_id": id}, "recursion_limit": 10_000}
            last = (await graph.ainvoke(state, config, durability="sync"))["items"][-1]
            return str(last["content"] if has_tool else last)

        async def run(id: str) -> str:
            items = messages("agent0", [prompt(id)]) if has_tool else [prompt(id)]
            return await invoke(id, {"items": items})

        # Invoking a thread with None resumes it. The caller has to know which threads to resume.
        yield Peer(run, lambda id: invoke(id, None))


if __name__ == "__main__":
    main(open_peer)
