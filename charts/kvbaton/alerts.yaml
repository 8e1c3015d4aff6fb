# Prometheus rules. Targets need the labels namespace, release, role and pod, and may have node.
# The chart narrows each release=~".+" to its own release.
groups:
  - name: kvbaton
    rules:
      - alert: KvbatonNothingServes
        # Routers are then unready and get no requests, so none is counted as failed.
        expr: |
          count by (namespace, release) (up{release=~".+", role=~"router|prefill|decode|mixed|controller"})
            unless sum by (namespace, release) (kvbaton_router_workers_ready{release=~".+"}) > 0
            or sum by (namespace, release, model) (kvbaton_router_workers_ready{release=~".+", model!=""}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router has a ready worker{{ with $labels.model }} for {{ . }}{{ end }}."
          runbook: >-
            This is normal while the first workers load. Otherwise kubectl get pods shows which are
            Pending or crashing, and kubectl describe pod the cause. If all are running, a router's log
            says why it does not use them.

      - alert: KvbatonTargetsMissed
        expr: |
          (sum by (namespace, release, model) (increase(kvbaton_request_targets_total{release=~".+", verdict!="met"}[5m])) >= 5)
            / sum by (namespace, release, model) (increase(kvbaton_request_targets_total{release=~".+"}[5m])) > 0.05
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests miss the latency targets or fail."
          runbook: >-
            See "By the targets" on the service dashboard. For first_token_late, add prefill workers.
            For gap_too_long, add decode workers, unless failovers explain it. For failed, see "Errors
            by cause". If autoscaling is on, look for Pending pods and for a role at its maxReplicas.

      - alert: KvbatonWorkerStalled
        # A stalled worker soon ends itself, so the alert has to remember it.
        expr: max_over_time(kvbaton_stall_seconds{release=~".+"}[5m]) > 15
        labels: {severity: warning}
        annotations:
          summary: "A step in {{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} made no progress for {{ $value | humanizeDuration }}."
          runbook: >-
            Its streams move and it is replaced, without your help. Read its log with kubectl logs
            --previous. If it happens again on one node, look for GPU errors in that node's kernel log,
            and cordon it.

      - alert: KvbatonPodSilent
        expr: up{release=~".+", role=~"router|prefill|decode|mixed|controller"} == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} does not answer Prometheus."
          runbook: >-
            If every pod is silent, add Prometheus to networkPolicy.adminFrom. Otherwise this one is
            frozen or keeps crashing, and kubectl describe pod shows its last error.

      - alert: KvbatonRecomputeReplacesTransfers
        expr: |
          sum by (namespace, release) (rate(kvbaton_kv_transfer_failures_total{release=~".+"}[5m]))
            / sum by (namespace, release) (
                rate(kvbaton_kv_transfer_failures_total{release=~".+"}[5m]) + rate(kvbaton_kv_transfers_total{release=~".+"}[5m])
              ) > 0.1
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of handoffs end in recompute."
          runbook: >-
            Tokens are still right, but decode computes prompts again. Run kvbaton doctor in a decode
            pod, and check that workers can reach one another on every port. If leases are being revoked
            instead, the pools are too small: add decode workers or raise --kv-cache-tokens.

      - alert: KvbatonTransfersBlocked
        expr: max by (namespace, release) (kvbaton_router_transfer_breakers_open{release=~".+"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "KV cannot be read between {{ $value }} pairs of workers, so requests are not split there."
          runbook: >-
            A router's /admin/workers lists each worker's unreadable_sources. Run kvbaton doctor between
            the two pods, and look for a network policy or a firewall that drops their KV ports. A
            breaker closes when a request has probed it, so it stays open on an idle fleet.

      - alert: KvbatonKvOverTcp
        expr: |
          sum without (transport) (rate(kvbaton_kv_read_bytes_total{release=~".+", transport=~"tcp|staged_tcp"}[5m])) > 0
            and kvbaton_rdma_expected{release=~".+"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} reads KV over TCP, though it should have RDMA."
          runbook: >-
            kvbaton status names the peers that are read over TCP. Run kvbaton doctor --require-rdma in
            both pods. The usual causes are a missing RDMA resource, a port that is down and a low limit
            on locked memory.

      - alert: KvbatonQuarantineGrowing
        # It empties as reads end, so whatever stays can only be added to.
        expr: kvbaton_kv_blocks_quarantined{release=~".+"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} has {{ $value }} blocks in quarantine, and it does not empty."
          runbook: >-
            Reads from a frozen or unreachable worker never ended. Delete that worker's pod. If the
            blocks stay, annotate this pod with kvbaton.io/drain=true, since only a restart frees them.

      - alert: KvbatonDrainStuck
        expr: kvbaton_drain_seconds{release=~".+"} > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} has been draining for {{ $value | humanizeDuration }}."
          runbook: >-
            See "Drain progress" on the lifecycle dashboard. A worker finishes its streams in place when
            no peer with its fingerprint has room, so add one. A router waits for its longest stream,
            which ends with an error at drain.timeoutSeconds.

      - alert: KvbatonMixedFingerprints
        expr: max by (namespace, release) (kvbaton_router_fingerprints{release=~".+"}) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Workers have {{ $value }} fingerprints, and streams cannot move between them."
          runbook: >-
            This is normal during a rollout of new weights. Otherwise the router's log says what differs,
            after "will not be paired". Pin model.revision, put flags in workers.args, and keep both roles
            on one kind of device.

      - alert: KvbatonConfigRefused
        expr: max by (namespace, release, file) (kvbaton_router_config_faults{release=~".+"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Routers refuse all or part of the file of {{ $labels.file }}."
          runbook: >-
            A router's log has the cause, after "keeping the last good version" or "is refused". Routers
            go on with what they had, but one that restarts cannot start with a broken file of tenants.

      - alert: KvbatonStoreFailing
        expr: sum by (namespace, release, kind) (increase(kvbaton_store_errors_total{release=~".+"}[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The database of stored responses fails as {{ $labels.kind }}."
          runbook: >-
            Requests to /v1/responses that store or refer to anything get a 503, and background responses
            pause; all else is served. A router's log has the cause, after "the store". For full, give the
            database more disk, or lower store.retentionDays. For too_new, a later release has changed the
            tables: upgrade again, or name another database.

      - alert: KvbatonAuditMismatch
        # A router lists a mismatch for an hour, unless it is replaced sooner.
        expr: |
          max by (namespace, release, model, at_fault, kv_path) (max_over_time(kvbaton_audit_mismatch_info{release=~".+"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "An audit found wrong output{{ with $labels.model }} from {{ . }}{{ end }}. At fault: {{ $labels.at_fault }}. The KV's path: {{ $labels.kv_path }}."
          runbook: >-
            The reply was already delivered. A router's log has its request id, after "audit mismatch".
            The worker at fault has lost its cache, and is drained if it errs again. Save its log, look
            for GPU and memory errors in its node's kernel log, and delete its pod. If one node is named
            twice, cordon it. If many are, suspect what their paths share: the network or the disk tier.

      - alert: KvbatonDiskTierFailing
        expr: sum by (namespace, release, pod, node, cause) (increase(kvbaton_kv_offload_errors_total{release=~".+"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk tier of {{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} keeps failing, with the cause {{ $labels.cause }}."
          runbook: >-
            Tokens are still right, but prefixes are computed again. For io, check that /kv-offload in the
            pod is mounted, writable and not full, and keep prefixCache.disk.sizeGiB below the volume's
            size. For slow, use a faster volume. For corrupt, look for a failing disk, or for another
            program that writes there.

      - alert: KvbatonAuditsSkipped
        expr: |
          (sum by (namespace, release, model) (increase(kvbaton_audits_total{release=~".+", result="skipped"}[30m])) >= 5)
            / sum by (namespace, release, model) (increase(kvbaton_audits_total{release=~".+"}[30m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of audits{{ with $labels.model }} of {{ . }}{{ end }} are skipped, so wrong output may go unnoticed."
          runbook: >-
            Audits run at the lowest priority, so a saturated fleet skips them: add workers, or lower
            audits.rate. Workers of an earlier release cannot be audited, so finish the rollout. Nor can
            those with --numerics fast: drop that flag, or set audits.rate to 0.

      - alert: KvbatonRouterRestarting
        # A container that restarts keeps its pod's name, while a rollout makes new pods.
        expr: |
          max by (namespace, release, pod, node) (max_over_time(process_start_time_seconds{release=~".+", role="router"}[15m]))
            > min by (namespace, release, pod, node) (min_over_time(process_start_time_seconds{release=~".+", role="router"}[15m]))
        labels: {severity: warning}
        annotations:
          summary: "The router {{ $labels.pod }}{{ with $labels.node }} on {{ . }}{{ end }} has restarted, which ended its open streams."
          runbook: >-
            kubectl describe pod gives the number of restarts and the last state, and kubectl logs
            --previous the last words. For OOMKilled, raise the routers' memory or lower --max-sequences.
            After a failed liveness probe, look for CPU throttling. A router that cannot start at all
            raises KvbatonPodSilent instead.

      - alert: KvbatonUnauthorizedRequests
        expr: |
          (sum by (namespace, release) (increase(kvbaton_request_errors_total{release=~".+", cause="unauthorized"}[5m])) >= 20)
            / sum by (namespace, release) (increase(kvbaton_requests_total{release=~".+"}[5m])) > 0.05
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get a 401."
          runbook: >-
            If it began with a change of keys, a client still has an old one: put that key back beside the
            new one, and see on the tenants dashboard whose requests stopped. If every request fails, check
            that the gateway passes the Authorization header on. Otherwise someone may be guessing keys. A
            router logs each refusal with its X-Request-Id, by which the gateway's log names the sender.

      - alert: KvbatonControllerLeaderless
        # A release without a controller has no such target.
        expr: |
          count by (namespace, release) (up{release=~".+", role="controller"})
            unless sum by (namespace, release) (kvbaton_controller_leader{release=~".+"}) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "No controller leads, so nothing is autoscaled and no eviction is prepared."
          runbook: >-
            Requests are still served. kubectl get lease shows the last holder, and a controller's log says
            why it cannot take the Lease: usually the API server is out of reach, or the service account
            has lost its Role. If the controllers do not answer Prometheus either, see KvbatonPodSilent.
