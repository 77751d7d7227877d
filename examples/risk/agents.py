"""The three children and the reporter. Rows pass between them as refs, never through a prompt."""

from typing import Any

from callboard import Context, ToolError

Record = dict[str, Any]
WINDOW_DAYS = 7
SIGNALS = "SELECT day, name AS kind, points FROM signals JOIN kinds ON kinds.id = kind"
PARTS = {
    "ranking": "The ranking is missing: top_entities gave no result.",
    "evidence": "The evidence is missing: evidence_windows gave no result.",
    "check": "The citation check is missing: citation_check gave no result.",
}


async def top_entities(_: Record, context: Context) -> Record:
    ranking = await _select(
        context,
        "SELECT entity, sum(points) AS score FROM signals "
        "GROUP BY entity ORDER BY score DESC, entity LIMIT 10",
    )
    scores = ", ".join(f"{each['entity']} ({each['score']})" for each in ranking)
    return await _report(context, f"Riskiest entities, with scores: {scores}.", ranking=ranking)


async def evidence_windows(request: Record, context: Context) -> Record:
    ranking = await _open(context, request["ref"], "ranking")
    evidence = [
        {"entity": each["entity"], **worst_window(await _signals(context, each["entity"]))}
        for each in ranking
    ]
    summary = f"Found the worst {WINDOW_DAYS} days of {len(evidence)} entities."
    return await _report(context, summary, ranking=ranking, evidence=evidence)


async def citation_check(request: Record, context: Context) -> Record:
    evidence = await _open(context, request["ref"], "evidence")
    faults = []
    for window in evidence:
        stored = await _signals(context, window["entity"])
        faults += [
            f"The signal cited for entity {window['entity']} on day {cited['day']} "
            "does not match the database."
            for cited in window["signals"]
            if cited not in stored
        ]
    count = sum(len(window["signals"]) for window in evidence)
    summary = f"{count - len(faults)} of {count} citations match the database."
    return await _report(context, summary, evidence=evidence, check={"faults": faults})


async def write_report(lead: Record, context: Context) -> Record:
    """Code fills in the figures and the gaps, so the lead can neither miscopy nor hide them."""
    parts: Record = {}
    for ref in lead.get("refs") or []:
        if ref.startswith("ref:"):
            parts |= await context.read_ref(ref)
    windows = {window["entity"]: window for window in parts.get("evidence", [])}
    missing = [message for part, message in PARTS.items() if part not in parts]
    missing += parts.get("check", {}).get("faults", [])
    return {
        "summary": lead["summary"],
        "complete": not missing,
        "missing": missing,
        "riskiest": [
            each | {"evidence": windows.get(each["entity"])} for each in parts.get("ranking", [])
        ],
    }


def worst_window(signals: list[Record]) -> Record:
    """The run of days with the most points, and the earliest if several tie."""
    windows = [
        [each for each in signals if first["day"] <= each["day"] < first["day"] + WINDOW_DAYS]
        for first in signals
    ]
    worst = max(windows, key=lambda window: sum(each["points"] for each in window))
    return {"first_day": worst[0]["day"], "last_day": worst[-1]["day"], "signals": worst}


async def _select(context: Context, sql: str) -> list[Record]:
    table = await context.call("sql_query", sql=sql)
    return [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]


async def _signals(context: Context, entity: int) -> list[Record]:
    return await _select(context, f"{SIGNALS} WHERE entity = {entity:d} ORDER BY day")


async def _open(context: Context, ref: str, part: str) -> Any:
    parts = await context.read_ref(ref)
    if part not in parts:
        raise ToolError(f"That ref holds no {part}. Pass the ref from the step before this one.")
    return parts[part]


async def _report(context: Context, summary: str, **parts: Any) -> Record:
    return {"summary": summary, "refs": [await context.make_ref(parts)]}
