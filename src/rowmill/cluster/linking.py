"""Linking to several engines at once, within one time limit."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from rowmill.cluster.futures import wait_for
from rowmill.cluster.peer import Peer
from rowmill.cluster.values import LLMClusterInfo, Status
from rowmill.errors import RowmillError


def link_all(clusters: Sequence[LLMClusterInfo], pattern: Peer) -> list[Peer | Status]:
    """For each cluster its checked Peer, or what went wrong. A slow one holds up no other.

    Each is `pattern` at another address, and its `silence` is the time limit.
    """
    timeout = pattern.silence

    def attempt(cluster: LLMClusterInfo, outcome: Future[Peer | Status]) -> None:
        try:
            outcome.set_result(_link(cluster, pattern))
        except Exception as error:
            outcome.set_exception(error)

    outcomes: list[Future[Peer | Status]] = [Future() for _ in clusters]
    for pair in zip(clusters, outcomes, strict=True):
        threading.Thread(target=attempt, args=pair, name="rowmill-linking", daemon=True).start()
    wait_for(outcomes, timeout)
    return [
        outcome.result()
        if outcome.done()
        else Status(f"Cluster {cluster.remote_cluster_id} timed out after {timeout} s.")
        for cluster, outcome in zip(clusters, outcomes, strict=True)
    ]


def summary(statuses: Sequence[Status]) -> tuple[Status, tuple[Status, ...]]:
    problems = " ".join(status.problem for status in statuses if status.problem)
    return Status(problems or None), tuple(statuses)


def _link(cluster: LLMClusterInfo, pattern: Peer) -> Peer | Status:
    remote, local = cluster.remote_ip_infos, cluster.local_ip_infos
    name = f"Cluster {cluster.remote_cluster_id}"
    if cluster.remote_role.name == pattern.ours.role:
        return Status(f"{name} has this engine's own role. Link a Decoder to a Prompt engine.")
    if not remote:
        return Status(f"{name} has no address. Call append_remote_ip_info first.")
    problems = []
    for position, address in enumerate(remote):
        peer = replace(
            pattern,
            address=address,
            source=local[position].host if position < len(local) else None,
            silence=pattern.silence and pattern.silence / len(remote),
        )
        try:
            peer.link(cluster.remote_role.name, cluster.remote_cluster_id)
        except RowmillError as error:
            problems.append(str(error))
        else:
            return peer
    return Status(f"{name}: {' '.join(problems)}")
