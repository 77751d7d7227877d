"""The voters, and the count of their votes. None of them uses a language model."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from callboard import Context

# The weights and the voters' `sharpness` were tuned on the tickets that README.md describes.
WEIGHTS = {"by_meaning": 0.65, "by_words": 0.35, "judge": 0.35}
MAX_QUERY_CHARACTERS = 2_000  # recall's limit


class Vote(BaseModel):
    """One precedent's say in a voter's ballot. The weights of a ballot add up to 1."""

    intent: str
    weight: float = 1
    text: str = ""


async def vote_by_meaning(ticket: str, context: Context) -> list[Vote]:
    hits = await context.call("same_meaning", query=ticket[:MAX_QUERY_CHARACTERS])
    return ballot(hits, sharpness=16)


async def vote_by_words(ticket: str, context: Context) -> list[Vote]:
    hits = await context.call("same_words", query=ticket[:MAX_QUERY_CHARACTERS])
    return ballot(hits, sharpness=4)


def ballot(hits: list[dict[str, Any]], sharpness: int) -> list[Vote]:
    """The greater the sharpness, the more the nearest precedents outweigh the others."""
    weights = [max(hit["score"], 0.001) ** sharpness for hit in hits]
    return [
        Vote(intent=hit["fields"]["category"], weight=weight / sum(weights), text=hit["text"])
        for hit, weight in zip(hits, weights, strict=True)
    ]


def abstain(question: str) -> dict[str, str]:
    """Stands in for a judge that fails. It backs no intent, so a person is asked."""
    return {"intent": ""}


def count(ballots: dict[str, list[Vote]]) -> dict[str, Any]:
    """The leading intent and its share of all votes, with precedents for it and its rivals."""
    total = sum(WEIGHTS[voter] for voter in ballots)
    shares, texts = defaultdict(float), defaultdict(list)
    for voter, votes in ballots.items():
        for vote in votes:
            shares[vote.intent] += vote.weight * WEIGHTS[voter] / total
            if vote.text and vote.text not in texts[vote.intent]:
                texts[vote.intent].append(vote.text)
    # An intent that the judge made up has no precedent, and cannot win.
    leader, *rivals = sorted(texts, key=shares.get, reverse=True)[:3]
    candidates = [leader, *rivals[:1], *(each for each in rivals[1:] if shares[each] >= 0.1)]
    return {
        "intent": leader,
        "share": round(shares[leader], 3),
        "alternatives": rivals,
        "candidates": {intent: texts[intent][:2] for intent in candidates},
    }


def read_intents() -> list[str]:
    with Path(__file__).with_name("precedents.csv").open(encoding="utf-8-sig", newline="") as file:
        delimiter = csv.Sniffer().sniff(file.readline(), ",;\t|").delimiter
        file.seek(0)
        rows = csv.DictReader(file, delimiter=delimiter, restval="", skipinitialspace=True)
        intents = {row["category"].strip() for row in rows if row["text"].strip()}
    if "" in intents:
        raise ValueError("A row of precedents.csv has no category. Fill it in, or remove the row.")
    return sorted(intents)


class Classification(BaseModel, extra="forbid"):
    intent: Literal[*read_intents()]
