"""The engines that an LLMEngine is linked to. It links to several at once, in one time limit."""

import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from rowmill.cluster.futures import wait_for
from rowmill.cluster.peer import Peer
from rowmill.cluster.values import LLMClusterInfo, Status
from rowmill.cluster.wire import Identity
from rowmill.errors import RowmillError


@dataclass(frozen=True)
class Links:
    """Each of its peers is made with these settings, which mean what a Peer's do."""

    ours: Identity
    secret: str | None
    silence: float
    tls: ssl.SSLContext | None
    peers: dict[int, Peer] = field(default_factory=dict)  # by cluster id

    def link(self, clusters: Sequence[LLMClusterInfo], timeout: float | None) -> list[Status]:
        """A status for each cluster. A slow one holds up no other."""

        def attempt(cluster: LLMClusterInfo, outcome: Future[Peer | Status]) -> None:
            try:
                outcome.set_result(self._reach(cluster, timeout))
            except Exception as error:
                outcome.set_exception(error)

        outcomes: list[Future[Peer | Status]] = [Future() for _ in clusters]
        for pair in zip(clusters, outcomes, strict=True):
            threading.Thread(target=attempt, args=pair, name="rowmill-linking", daemon=True).start()
        wait_for(outcomes, timeout)
        statuses = []
        for cluster, outcome in zip(clusters, outcomes, strict=True):
            cluster_id = cluster.remote_cluster_id
            if not outcome.done():
                statuses.append(Status(f"Cluster {cluster_id} timed out after {timeout} s."))
            elif isinstance(reached := outcome.result(), Peer):
                self.peers[cluster_id] = replace(reached, silence=self.silence)
                statuses.append(Status())
            else:
                statuses.append(reached)
        return statuses

    def unlink(self, cluster_id: int) -> Status:
        was_linked = self.peers.pop(cluster_id, None) is not None
        return Status(None if was_linked else f"Cluster {cluster_id} is not linked.")

    def _reach(self, cluster: LLMClusterInfo, timeout: float | None) -> Peer | Status:
        """A checked Peer at its first address that answers, or what went wrong."""
        remote, local = cluster.remote_ip_infos, cluster.local_ip_infos
        name = f"Cluster {cluster.remote_cluster_id}"
        if cluster.remote_role.name == self.ours.role:
            return Status(f"{name} has this engine's own role. Link a Decoder to a Prompt engine.")
        if not remote:
            return Status(f"{name} has no address. Call append_remote_ip_info first.")
        problems, silence = [], timeout and timeout / len(remote)
        for position, address in enumerate(remote):
            source = local[position].host if position < len(local) else None
            peer = Peer(address, self.ours, self.secret, silence, source, self.tls)
            try:
                peer.link(cluster.remote_role.name, cluster.remote_cluster_id)
            except RowmillError as error:
                problems.append(str(error))
            else:
                return peer
        return Status(f"{name}: {' '.join(problems)}")
