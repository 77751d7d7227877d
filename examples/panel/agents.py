"""The agent that needs no model."""

from typing import Any


def compare(joined: dict[str, Any]) -> dict[str, Any]:
    """The reviews that came in and, if their verdicts differ, who said what."""
    reviews = {name: review for name, review in joined["results"].items() if review}
    verdicts = {name: review["verdict"] for name, review in reviews.items()}
    differ = len(set(verdicts.values())) > 1
    return {"reviews": reviews, "contradiction": verdicts if differ else None}
