# Prometheus alert rules for one cluster, whose controllers are all scraped under the job name "hasched".
groups:
  - name: hasched
    rules:
      - alert: HaschedNoLeader
        expr: max(hasched_is_leader) == 0 or absent(hasched_is_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so no job is accepted or started. Running jobs go on.

      - alert: HaschedControllerDown
        expr: up{job="hasched"} == 0 or hasched_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down or not ready. Its /healthz says why."

      - alert: HaschedControllerCutOff
        expr: hasched_member_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The leader cannot count on {{ $labels.member }}. One more failure may cost the quorum."

      - alert: HaschedFrequentElections
        expr: max(increase(hasched_leader_changes_total[15m])) > 4
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing. Check the controllers' disks, load and network.

      - alert: HaschedReplicationLag
        expr: hasched_member_lag_entries > 5000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} is {{ $value }} log entries behind."

      - alert: HaschedSchedulerFailing
        expr: hasched_scheduler_synced == 0 or increase(hasched_scheduler_restarts_total[15m]) > 2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler process of {{ $labels.instance }} keeps failing. A plugin may be broken."

      - alert: HaschedDiskFilling
        expr: hasched_disk_free_bytes / hasched_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The data disk of {{ $labels.instance }} is over 90% full."

      - alert: HaschedSnapshotDamaged
        expr: hasched_damaged == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a damaged snapshot, and too few intact controllers to rebuild it from."

      - alert: HaschedReplicasDiffer
        expr: max(hasched_state_mismatch) == 1
        labels: {severity: critical}
        annotations:
          summary: The controllers' states differ, or did within a day. `hasched status` names the odd one out.

      - alert: HaschedLogLost
        expr: max(hasched_log_lost) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The controllers lack log entries that were acknowledged. `hasched status` says what to do.

      - alert: HaschedBackupOverdue
        expr: hasched_backup_overdue == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has taken no backup for too long. `hasched status` says why."

      - alert: HaschedWorkersOutOfReach
        expr: sum(hasched_workers{state=~"silent|lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers are silent or lost. `hasched workers` names them."

      - alert: HaschedNoWorkerUp
        expr: sum(hasched_workers{state="up"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker takes work, so no job can start. `hasched workers` says why.

      - alert: HaschedWorkersDrained
        expr: sum(hasched_workers{state=~"draining|drained"}) / sum(hasched_workers) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the workers are drained. `hasched workers` says why."

      - alert: HaschedJobsStuck
        expr: >-
          sum(hasched_jobs{state="pending"}) >= 1000
          unless sum(hasched_jobs{state="running"}) > 0
          unless sum(delta(hasched_jobs{state=~"done|failed|timeout"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs are pending and none runs. `hasched why ID` says what one waits for."

      - alert: HaschedJobsPilingUp
        expr: >-
          sum(hasched_jobs{state="pending"}) >= 1000
          and sum(hasched_jobs{state="pending"}) > sum(hasched_jobs{state="pending"} offset 1h)
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs are pending, and the queue has grown for six hours."

      - alert: HaschedClockSkew
        expr: abs(hasched_member_clock_skew_seconds) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.member }} is {{ $value }} s off the leader's."

      - alert: HaschedCertificateExpiring
        expr: >-
          hasched_certificate_expiry_timestamp_seconds - time() < 14 * 86400
          or hasched_worker_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate has failed to renew itself, and expires within two weeks. `hasched status` names the node.

      - alert: HaschedSheddingLoad
        expr: sum(rate(hasched_http_requests_total{status="429"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being turned away, for overload or at the cap on pending jobs.

      - alert: HaschedNotificationsStuck
        expr: min_over_time(hasched_receivers_failing[30m]) > 0 or min_over_time(hasched_notices_waiting[30m]) > 1000
        labels: {severity: warning}
        annotations:
          summary: A receiver of notifications is down or too slow.
