"""Keeps one caller, which is one client connection, from taking every place in a queue."""

from collections import Counter

# For each so many places there is a spare one.
PLACES_FOR_A_SPARE = 8


def has_room(held: Counter[str], caller: str, limit: int) -> bool:
    """Past `limit` there are spare places for the others, while one caller holds over half of it.

    They are extra and not set aside, so that a caller who is alone can still use all of `limit`.
    """
    total = held.total()
    if total < limit:
        return True
    if total >= limit + limit // PLACES_FOR_A_SPARE:
        return False
    ((greediest, most),) = held.most_common(1)
    return caller != greediest and 2 * most > limit
