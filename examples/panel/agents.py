"""The agent that needs no model."""

from collections import Counter
from typing import Any


def compare(joined: dict[str, Any]) -> dict[str, Any]:
    """The reviews that came in, who said what if they differ, and the one that wins the vote.

    None wins without a majority, or over a reviewer who rates the risk high.
    """
    reviews = {name: review for name, review in joined["results"].items() if review}
    risks = {name: review["risk"] for name, review in reviews.items()}
    votes = Counter(risks.values())
    [(leader, count)] = votes.most_common(1)
    wins = count > len(risks) / 2 and (leader == "high" or "high" not in votes)
    winner = next(review for review in reviews.values() if review["risk"] == leader)
    return {
        "reviews": reviews,
        "contradiction": risks if len(votes) > 1 else None,
        "winner": winner if wins else None,
    }
