# Alerts on tarnfs's metrics. Name this file under rule_files in prometheus.yml.
groups:
  - name: tarnfs
    rules:
      - alert: TarnfsDown
        expr: up{job="tarnfs"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The mount at {{ $labels.instance }} does not answer."

      - alert: TarnfsDropRejected
        expr: tarnfs_table_rejected_drops > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has drops in rejected/. Mend them, and run tarnfs retry."

      - alert: TarnfsDropWaiting
        expr: tarnfs_table_longest_wait_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "A drop for {{ $labels.table }} has waited for over an hour."

      # Only a table with the property tarnfs.max-idle has the series on the right.
      - alert: TarnfsFeedStopped
        expr: time() - tarnfs_table_last_commit_timestamp_seconds > tarnfs_table_max_idle_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No commit has changed a row of {{ $labels.table }} within its tarnfs.max-idle."

      - alert: TarnfsOutboxLagging
        expr: tarnfs_outbox_lag_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "The outbox {{ $labels.outbox }} of {{ $labels.table }} is over an hour behind."

      - alert: TarnfsQuotaNearlyFull
        expr: tarnfs_state_bytes >= 0.9 * (tarnfs_state_bytes + tarnfs_state_free_bytes)
        labels: {severity: critical}
        annotations:
          summary: "Kept drops nearly fill --state-size or its disk, and new ones will be refused."

      - alert: TarnfsMaintenanceFailing
        expr: tarnfs_table_maintenance_failing == 1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Maintenance of {{ $labels.table }} keeps failing. See .tarnfs/errors.log."

      - alert: TarnfsTableUnreadable
        expr: tarnfs_table_unreadable == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} cannot be read. Run tarnfs status --check for the cause."

      - alert: TarnfsSurveyFailing
        expr: tarnfs_survey_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The mount cannot look at all its tables, so their metrics may be out of date."
