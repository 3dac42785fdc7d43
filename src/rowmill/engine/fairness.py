"""Whose turn it is on a server. A slot is the place of one running sequence."""

from collections import Counter
from collections.abc import Container, Iterable

from rowmill.engine.sequence import S


def fair_order(waiting: Iterable[S], running: list[S]) -> list[S]:
    """The client with the fewest slots, then its request with the fewest, then the lowest rank.

    Each sequence counts as a slot for those behind it, so clients and requests take turns.
    """
    requests = Counter(sequence.request_id for sequence in running)
    clients = Counter(sequence.client for sequence in running)

    def turn(slots: Counter[int], owner: int) -> int:
        slots[owner] += 1
        return slots[owner]

    line = sorted(waiting, key=lambda s: (turn(requests, s.request_id), s.rank))
    return sorted(line, key=lambda s: (turn(clients, s.client), s.rank))


def displaced_by(newcomer: S, running: list[S], planned: Container[S] = ()) -> S | None:
    """The sequence that must give up its slot: another client's, or else another request's.

    Its owner has at least two slots more than the newcomer's, so it cannot take the slot back.
    """
    requests = Counter(sequence.request_id for sequence in running)
    clients = Counter(sequence.client for sequence in running)
    candidates = (
        sequence
        for sequence in reversed(running)  # among equals, the youngest
        if sequence not in planned
        and (
            requests[sequence.request_id] > requests[newcomer.request_id] + 1
            if sequence.client == newcomer.client
            else clients[sequence.client] > clients[newcomer.client] + 1
        )
    )
    return max(candidates, key=lambda s: (clients[s.client], requests[s.request_id]), default=None)
