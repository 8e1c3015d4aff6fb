"""Leader election on a Lease. The Kubernetes client's own has no timeouts, and never resigns."""

from kvbaton_controller.cluster import Cluster

LEASE_S = 15  # a standby takes over a Lease that has not changed for this long
_RENEW_DEADLINE_S = 10  # a leader that cannot renew stands down well before that
_RENEW_PERIOD_S = 2


class Election:
    """Makes at most one controller the leader at any time.

    Each `now` is this process's monotonic clock. The times in the Lease come from other hosts, so
    they are never read. One thread may call `campaign` and `resign`, and any may call `is_leader`.
    """

    def __init__(self, cluster: Cluster, lease: str, identity: str) -> None:
        self._cluster = cluster
        self._lease = lease
        self._identity = identity
        self._renewed_at = float("-inf")
        self._seen_version = ""
        self._version_changed_at = 0.0

    def is_leader(self, now: float) -> bool:
        return now - self._renewed_at < _RENEW_DEADLINE_S

    def campaign(self, now: float) -> None:
        """Renews the Lease, or takes it if it is free or has expired. Raises ClusterError."""
        if now - self._renewed_at < _RENEW_PERIOD_S:
            return
        holder, version = self._cluster.lease(self._lease)
        if version != self._seen_version:
            self._seen_version = version
            self._version_changed_at = now
        has_expired = now - self._version_changed_at >= LEASE_S
        if holder in ("", self._identity) or has_expired:
            self._cluster.set_lease(self._lease, version, self._identity, LEASE_S)
            self._renewed_at = now
        else:
            self._renewed_at = float("-inf")

    def resign(self) -> None:
        """Frees the Lease, so that a standby need not wait for it. Raises ClusterError."""
        self._renewed_at = float("-inf")
        holder, version = self._cluster.lease(self._lease)
        if holder == self._identity:
            self._cluster.set_lease(self._lease, version, "", LEASE_S)
