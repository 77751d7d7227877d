"""The agent that needs no model."""

from collections import Counter
from typing import Any


def compare(joined: dict[str, Any]) -> dict[str, Any]:
    """The reviews that came in, who said what if they differ, and the one that wins the vote.

    None wins without a majority, or over a reviewer who finds the change dangerous.
    """
    reviews = {name: review for name, review in joined["results"].items() if review}
    ratings = {name: review["rating"] for name, review in reviews.items()}
    votes = Counter(ratings.values())
    [(leader, count)] = votes.most_common(1)
    wins = count > len(ratings) / 2 and (leader == "dangerous" or "dangerous" not in votes)
    winner = next(review for review in reviews.values() if review["rating"] == leader)
    return {
        "reviews": reviews,
        "contradiction": ratings if len(votes) > 1 else None,
        "winner": winner if wins else None,
    }
