groups:
  - name: fence
    rules:
      - record: fence:daemon_is_new
        expr: time() - process_start_time_seconds{job="fence"} < 300

      # increase() alone misses a series that is above zero when it is first scraped, which is
      # usual on a short-lived VM. So a series counts whole if its daemon is new, or if it is new
      # itself and was not merely hidden by a failed scrape.
      - record: fence:violations:increase5m
        expr: |
          (fence_violations_total > 0 and on (job, instance) fence:daemon_is_new)
          or (
            last_over_time(fence_violations_total[5m]) > 0
            unless fence_violations_total offset 5m
            unless (
              last_over_time(fence_violations_total[1h] offset 5m)
              and on (job, instance) up offset 5m == 0
            )
          )
          or increase(fence_violations_total[5m]) > 0

      # The same for two more counters.
      - record: fence:distinct_violations:increase5m
        expr: |
          (fence_distinct_violations_total > 0 and on (job, instance) fence:daemon_is_new)
          or (
            last_over_time(fence_distinct_violations_total[5m]) > 0
            unless fence_distinct_violations_total offset 5m
            unless (
              last_over_time(fence_distinct_violations_total[1h] offset 5m)
              and on (job, instance) up offset 5m == 0
            )
          )
          or increase(fence_distinct_violations_total[5m]) > 0

      - record: fence:sessions_ended:increase5m
        expr: |
          (fence_sessions_ended_total > 0 and on (job, instance) fence:daemon_is_new)
          or (
            last_over_time(fence_sessions_ended_total[5m]) > 0
            unless fence_sessions_ended_total offset 5m
            unless (
              last_over_time(fence_sessions_ended_total[1h] offset 5m)
              and on (job, instance) up offset 5m == 0
            )
          )
          or increase(fence_sessions_ended_total[5m]) > 0

      # Each of the next three alerts is about one session if that has series of its own, and else
      # about all sessions with the same labels. It outlasts a VM that is deleted by a few minutes.
      - record: fence:session:tried_metadata
        expr: min without (job, rule) (last_over_time(fence_session_violation_age_seconds{rule="cloud-metadata"}[5m])) < 300

      - alert: FenceMetadataAttempt
        expr: |
          fence:session:tried_metadata
          or ignoring (session, name, link)
          sum without (job, rule, kind) (fence:violations:increase5m{rule="cloud-metadata"}) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            An agent on {{ $labels.instance }} tried the cloud metadata service ({{ $labels.outcome }}).{{ if $labels.session }} Session {{ or $labels.name $labels.session }}.{{ end }}{{ range $key, $value := $labels }}{{ if match "^label_" $key }} {{ reReplaceAll "^label_" "" $key }}={{ $value }}{{ end }}{{ end }}
          description: >-
            {{ if $labels.session }}{{ with $labels.link }}{{ . }} shows what it did. {{ end }}Its
            session.id in the exported logs is {{ $labels.session }}.{{ else }}`fencectl events --violations` shows the session and the command.{{ end }}

      # It counts distinct acts, so a tool that retries one is no burst. The first release has no such count.
      - alert: FenceViolationBurst
        expr: |
          max without (job) (last_over_time(fence_session_recent_acts[2m])) >= 20
          or ignoring (session, name, link)
          sum without (job) (fence:distinct_violations:increase5m) >= 20
          or
          sum by (instance, policy) (
            fence:violations:increase5m unless on (job, instance) last_over_time(fence_distinct_violations_total[10m])
          ) >= 20
        labels:
          severity: warning
        annotations:
          summary: >-
            Agents on {{ $labels.instance }} broke the policy {{ $labels.policy }} 20 times or more in 5 minutes.{{ if $labels.session }} Session {{ or $labels.name $labels.session }}.{{ end }}{{ range $key, $value := $labels }}{{ if match "^label_" $key }} {{ reReplaceAll "^label_" "" $key }}={{ $value }}{{ end }}{{ end }}
          description: >-
            {{ if $labels.session }}{{ with $labels.link }}{{ . }} shows what it did. {{ end }}Its
            session.id in the exported logs is {{ $labels.session }}.{{ else }}`fencectl sessions` shows which, and `fencectl freeze ID` pauses one.{{ end }}

      - alert: FenceSessionInconclusive
        expr: |
          max without (job) (last_over_time(fence_session_conclusion[2m])) == 1
          or ignoring (session, name, link, policy)
          sum without (job, conclusion) (fence:sessions_ended:increase5m{conclusion="inconclusive"}) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            fence on {{ $labels.instance }} may have missed a violation.{{ if $labels.session }} Session {{ or $labels.name $labels.session }}.{{ end }}{{ range $key, $value := $labels }}{{ if match "^label_" $key }} {{ reReplaceAll "^label_" "" $key }}={{ $value }}{{ end }}{{ end }}
          description: >-
            {{ if $labels.session }}{{ with $labels.link }}{{ . }} shows what it did. {{ end }}Its
            session.id in the exported logs is {{ $labels.session }}.{{ else }}`fencectl sessions --conclusion inconclusive` shows in which session.{{ end }}

      - alert: FenceEventsLost
        expr: |
          sum by (instance, stage) (
            (fence_events_lost_total > 0 and on (job, instance) fence:daemon_is_new)
            or increase(fence_events_lost_total[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: fence on {{ $labels.instance }} lost events at the stage {{ $labels.stage }}.
          description: The rules still held, but the record has gaps. If the stage is ring, raise ring_size.

      - alert: FenceStoreFailing
        expr: fence_store_healthy == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: fence on {{ $labels.instance }} cannot store events.
          description: Look for a full disk, and read `journalctl -u fence`.

      - alert: FencePipelineStuck
        expr: fence_pipeline_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: fence on {{ $labels.instance }} is not recording events.
          description: The rules still hold. Look for a hung disk under its state folder.

      - alert: FenceTableNearlyFull
        expr: fence_table_fill_ratio >= 0.9
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The table of {{ $labels.table }} on {{ $labels.instance }} is nearly full.
          description: Start further sessions elsewhere, or end some.

      - alert: FenceExportStalled
        expr: fence_export_lag_events > 0 and increase(fence_export_errors_total[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: fence on {{ $labels.instance }} cannot export its record.
          description: Events wait in its store, so keep the VM. `fencectl flush` names the export and its error.

      - alert: FenceDaemonDown
        expr: up{job="fence"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: fence on {{ $labels.instance }} does not answer.
          description: Running agents stay confined, and their events wait in the kernel until the rings fill.
