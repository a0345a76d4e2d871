# Unit tests of the alert rules, for `promtool test rules`.
rule_files:
  - ../../../deploy/prometheus/fence-rules.yml

tests:
  - name: an attempt on the metadata service fires at once, and clears
    interval: 1m
    input_series:
      - series: &attempts fence_violations_total{job="fence",instance="vm",policy="default",rule="cloud-metadata",outcome="blocked"}
        values: 0x9 1x10
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceMetadataAttempt }
      - &attempt_fires
        eval_time: 10m
        alertname: FenceMetadataAttempt
        exp_alerts:
          - exp_labels: { severity: critical, instance: vm, policy: default, outcome: blocked }
            exp_annotations:
              summary: An agent on vm tried the cloud metadata service (blocked).
              description: "`fencectl events --violations` shows the session and the command."
      - { eval_time: 16m, alertname: FenceMetadataAttempt }

  - name: an attempt before the series' first scrape fires
    interval: 1m
    input_series:
      - { series: *attempts, values: _x10 1x10 }
    alert_rule_test:
      - *attempt_fires
      - { eval_time: 16m, alertname: FenceMetadataAttempt }

  - name: an attempt after a restart fires, though the counter reads the same
    interval: 1m
    input_series:
      - { series: *attempts, values: 1x20 }
      - series: process_start_time_seconds{job="fence",instance="vm"}
        values: 0x9 590x10
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceMetadataAttempt }
      - *attempt_fires

  - name: a failed scrape does not make an old attempt new
    interval: 1m
    input_series:
      - { series: *attempts, values: 1x9 stale 1x10 }
      - series: up{job="fence",instance="vm"}
        values: 1x9 0 1x10
    alert_rule_test:
      - { eval_time: 11m, alertname: FenceMetadataAttempt }
      - { eval_time: 15m, alertname: FenceMetadataAttempt }
      - { eval_time: 11m, alertname: FenceDaemonDown }

  - name: a burst adds up over rules, and a trickle is none
    interval: 1m
    input_series:
      - series: fence_violations_total{job="fence",instance="vm",policy="default",rule="credentials"}
        values: 0+1x9 20x5
      - series: fence_violations_total{job="fence",instance="vm",policy="default",rule="default-write"}
        values: 0x9 10x5
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceViolationBurst }
      - { eval_time: 10m, alertname: FenceMetadataAttempt }
      - eval_time: 10m
        alertname: FenceViolationBurst
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm, policy: default }
            exp_annotations:
              summary: Agents on vm broke the policy default 20 times or more in 5 minutes.
              description: "`fencectl sessions` shows which, and `fencectl freeze ID` pauses one."

  - name: a session with series of its own is named once, and another team's attempt is not hidden by it
    interval: 1m
    input_series:
      - series: fence_violations_total{job="fence",instance="vm",policy="default",rule="cloud-metadata",outcome="blocked",label_team="red"}
        values: _x10 1x10
      - series: fence_violations_total{job="fence",instance="vm",policy="default",rule="cloud-metadata",outcome="blocked",label_team="blue"}
        values: _x10 1x10
      - series: fence_session_violation_age_seconds{job="fence",instance="vm",policy="default",rule="cloud-metadata",outcome="blocked",label_team="red",session="S1",name="fix",link="https://vm/#session=S1"}
        values: _x10 5+60x10
    alert_rule_test:
      - eval_time: 10m
        alertname: FenceMetadataAttempt
        exp_alerts:
          - exp_labels: { severity: critical, instance: vm, policy: default, outcome: blocked, label_team: red, session: S1, name: fix, link: "https://vm/#session=S1" }
            exp_annotations:
              summary: An agent on vm tried the cloud metadata service (blocked). Session fix. team=red
              description: "https://vm/#session=S1 shows what it did. Its session.id in the exported logs is S1."
          - exp_labels: { severity: critical, instance: vm, policy: default, outcome: blocked, label_team: blue }
            exp_annotations:
              summary: An agent on vm tried the cloud metadata service (blocked). team=blue
              description: "`fencectl events --violations` shows the session and the command."
      - { eval_time: 16m, alertname: FenceMetadataAttempt }

  - name: one act that is retried is no burst, and twenty acts are
    interval: 1m
    input_series:
      - series: fence_violations_total{job="fence",instance="vm",policy="default",rule="credentials"}
        values: 0+100x15
      - series: fence_distinct_violations_total{job="fence",instance="vm",policy="default",label_team="red"}
        values: 0 1x8 21x5
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceViolationBurst }
      - eval_time: 10m
        alertname: FenceViolationBurst
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm, policy: default, label_team: red }
            exp_annotations:
              summary: Agents on vm broke the policy default 20 times or more in 5 minutes. team=red
              description: "`fencectl sessions` shows which, and `fencectl freeze ID` pauses one."

  - name: an inconclusive session fires, with series of its own or without
    interval: 1m
    input_series:
      - series: fence_sessions_ended_total{job="fence",instance="vm",conclusion="inconclusive"}
        values: 0x9 1x10
      - series: fence_sessions_ended_total{job="fence",instance="vm",conclusion="violated"}
        values: 0+1x20
      - series: fence_session_conclusion{job="fence",instance="new",policy="default",session="S1"}
        values: 0x9 1x2 2x5
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceSessionInconclusive }
      - eval_time: 10m
        alertname: FenceSessionInconclusive
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm }
            exp_annotations:
              summary: fence on vm may have missed a violation.
              description: "`fencectl sessions --conclusion inconclusive` shows in which session."
          - exp_labels: { severity: warning, instance: new, policy: default, session: S1 }
            exp_annotations:
              summary: fence on new may have missed a violation. Session S1.
              description: Its session.id in the exported logs is S1.
      - { eval_time: 16m, alertname: FenceSessionInconclusive }

  - name: one lost event fires
    interval: 1m
    input_series:
      - series: &lost fence_events_lost_total{job="fence",instance="vm",stage="ring"}
        values: 0x9 1x10
    alert_rule_test:
      - { eval_time: 9m, alertname: FenceEventsLost }
      - &loss_fires
        eval_time: 10m
        alertname: FenceEventsLost
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm, stage: ring }
            exp_annotations:
              summary: fence on vm lost events at the stage ring.
              description: The rules still held, but the record has gaps. If the stage is ring, raise ring_size.
      - { eval_time: 16m, alertname: FenceEventsLost }

  - name: events lost before a new daemon's first scrape fire
    interval: 1m
    input_series:
      - { series: *lost, values: _x10 7x5 }
      - series: process_start_time_seconds{job="fence",instance="vm"}
        values: _x10 590x5
    alert_rule_test:
      - *loss_fires

  - name: a daemon that stays down fires
    interval: 1m
    input_series:
      - series: up{job="fence",instance="vm"}
        values: 1 0x5
      - series: up{job="other",instance="elsewhere"}
        values: 0x6
    alert_rule_test:
      - { eval_time: 2m, alertname: FenceDaemonDown }
      - eval_time: 3m
        alertname: FenceDaemonDown
        exp_alerts:
          - exp_labels: { severity: critical, job: fence, instance: vm }
            exp_annotations:
              summary: fence on vm does not answer.
              description: Running agents stay confined, and their events wait in the kernel until the rings fill.

  - name: a failing store and a stalled export fire
    interval: 1m
    input_series:
      - series: fence_store_healthy{instance="vm"}
        values: 1x4 0x10
      - series: fence_export_lag_events{instance="vm"}
        values: 9x15
      - series: fence_export_errors_total{instance="vm"}
        values: 0x4 1+1x10
    alert_rule_test:
      - { eval_time: 6m, alertname: FenceStoreFailing }
      - { eval_time: 9m, alertname: FenceExportStalled }
      - eval_time: 7m
        alertname: FenceStoreFailing
        exp_alerts:
          - exp_labels: { severity: critical, instance: vm }
            exp_annotations:
              summary: fence on vm cannot store events.
              description: Look for a full disk, and read `journalctl -u fence`.
      - eval_time: 10m
        alertname: FenceExportStalled
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm }
            exp_annotations:
              summary: fence on vm cannot export its record.
              description: Events wait in its store, so keep the VM. `fencectl flush` names the export and its error.

  - name: a stuck pipeline and a nearly full table fire
    interval: 1m
    input_series:
      - series: fence_pipeline_healthy{instance="vm"}
        values: 1x2 0x5
      - series: fence_table_fill_ratio{instance="vm",table="hosts"}
        values: 0.5x2 0.95x5
    alert_rule_test:
      - { eval_time: 3m, alertname: FencePipelineStuck }
      - { eval_time: 3m, alertname: FenceTableNearlyFull }
      - eval_time: 5m
        alertname: FencePipelineStuck
        exp_alerts:
          - exp_labels: { severity: critical, instance: vm }
            exp_annotations:
              summary: fence on vm is not recording events.
              description: The rules still hold. Look for a hung disk under its state folder.
      - eval_time: 5m
        alertname: FenceTableNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, instance: vm, table: hosts }
            exp_annotations:
              summary: The table of hosts on vm is nearly full.
              description: Start further sessions elsewhere, or end some.
