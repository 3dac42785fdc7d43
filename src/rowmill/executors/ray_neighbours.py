"""Which of a Ray job's workers share a node, and so its memory."""

import threading


class Neighbours:
    """The workers that have yet to load, and their nodes. A loaded one shows in the free memory."""

    def __init__(self) -> None:
        self._nodes: dict[object, str | None] = {}  # None until Ray has placed it
        self._changed = threading.Condition()

    def note(self, worker: object, node: str | None = None) -> None:
        with self._changed:
            self._nodes[worker] = node
            self._changed.notify_all()

    def forget(self, worker: object) -> None:
        with self._changed:
            self._nodes.pop(worker, None)
            self._changed.notify_all()

    def beside(self, worker: object, patience: float) -> int:
        """How many others are on its node.

        Waits until this one is placed or gone, and then up to `patience` seconds for the rest.
        """
        nodes = self._nodes
        with self._changed:
            self._changed.wait_for(lambda: worker not in nodes or nodes[worker] is not None)
            self._changed.wait_for(lambda: None not in nodes.values(), patience)
            return list(nodes.values()).count(nodes[worker]) - 1 if worker in nodes else 0
