# For `promtool test rules`. Each rule has series that must fire it, and a sound one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a stall
    interval: 1m
    input_series:
      - {series: 'paceline_last_progress_timestamp_seconds{instance="sound"}', values: 0+60x20}
      - {series: 'paceline_last_progress_timestamp_seconds{instance="stuck"}', values: 0+60x4 240x16}
    alert_rule_test:
      - {alertname: PacelineStalled, eval_time: 9m}
      - alertname: PacelineStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: critical}
            exp_annotations: {summary: No step was sampled and no update made for five minutes.}

  - name: a ratio off target
    interval: 1m
    input_series:
      - {series: 'paceline_steps_trained_total{instance="changed"}', values: 0+990x10 9900+9000x30}
      - {series: 'paceline_rows_earned_total{instance="changed"}', values: 0+1000x10 10000+9000x30}
      - {series: 'paceline_batch_rows{instance="changed"}', values: 10x40}
      - {series: 'paceline_steps_trained_total{instance="free"}', values: 0+1000x40}
      - {series: 'paceline_rows_earned_total{instance="free"}', values: 0x40}
      - {series: 'paceline_batch_rows{instance="free"}', values: 10x40}
      - {series: 'paceline_steps_trained_total{instance="few updates"}', values: 0x40}
      - {series: 'paceline_rows_earned_total{instance="few updates"}', values: 0+10x40}
      - {series: 'paceline_batch_rows{instance="few updates"}', values: 500x40}
      - {series: 'paceline_steps_trained_total{instance="behind"}', values: 0+700x40}
      - {series: 'paceline_rows_earned_total{instance="behind"}', values: 0+1000x40}
      - {series: 'paceline_batch_rows{instance="behind"}', values: 10x40}
      - {series: 'paceline_steps_trained_total{instance="ahead"}', values: 0+1300x40}
      - {series: 'paceline_rows_earned_total{instance="ahead"}', values: 0+1000x40}
      - {series: 'paceline_batch_rows{instance="ahead"}', values: 10x40}
    alert_rule_test:
      - {alertname: PacelineRatioOffTarget, eval_time: 9m}
      - alertname: PacelineRatioOffTarget
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: behind, severity: warning}
            exp_annotations: &ratio
              summary: Rows trained and rows earned have differed by over a fifth for ten minutes.
          - exp_labels: {instance: ahead, severity: warning}
            exp_annotations: *ratio

  - name: one policy's ratio off target
    interval: 1m
    input_series:
      - {series: 'paceline_batch_rows{instance="hidden"}', values: 10x40}
      - {series: 'paceline_policy_steps_trained_total{instance="hidden",policy="big"}', values: 0+9000x40}
      - {series: 'paceline_policy_rows_earned_total{instance="hidden",policy="big"}', values: 0+9000x40}
      - {series: 'paceline_policy_steps_trained_total{instance="hidden",policy="small"}', values: 0+0x40}
      - {series: 'paceline_policy_rows_earned_total{instance="hidden",policy="small"}', values: 0+1000x40}
      - {series: 'paceline_policy_steps_trained_total{instance="hidden",policy="rare"}', values: 0+0x40}
      - {series: 'paceline_policy_rows_earned_total{instance="hidden",policy="rare"}', values: 0+10x40}
      - {series: 'paceline_steps_trained_total{instance="hidden"}', values: 0+9000x40}
      - {series: 'paceline_rows_earned_total{instance="hidden"}', values: 0+10010x40}
      - {series: 'paceline_batch_rows{instance="one"}', values: 10x40}
      - {series: 'paceline_policy_steps_trained_total{instance="one",policy="shared"}', values: 0+700x40}
      - {series: 'paceline_policy_rows_earned_total{instance="one",policy="shared"}', values: 0+1000x40}
      - {series: 'paceline_steps_trained_total{instance="one"}', values: 0+700x40}
      - {series: 'paceline_rows_earned_total{instance="one"}', values: 0+1000x40}
    alert_rule_test:
      - alertname: PacelineRatioOffTarget
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: hidden, policy: small, severity: warning}
            exp_annotations: *ratio
          - exp_labels: {instance: one, policy: shared, severity: warning}
            exp_annotations: *ratio

  - name: a restart loop
    interval: 1m
    input_series:
      - {series: 'paceline_restarts_total{instance="one lost node"}', values: 0x4 16x30}
      - {series: 'paceline_start_timestamp_seconds{instance="one resume"}', values: 0x4 300x30}
      - {series: 'paceline_restarts_total{instance="roles"}', values: 0+1x5 5x30}
      - {series: 'paceline_start_timestamp_seconds{instance="driver"}', values: 0 _ 120 _ 240 _ 360x30}
    alert_rule_test:
      - alertname: PacelineRestartLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: roles, severity: warning}
            exp_annotations: &loop {summary: "Roles, or the driver itself, keep restarting."}
          - exp_labels: {instance: driver, severity: warning}
            exp_annotations: *loop
      - {alertname: PacelineRestartLoop, eval_time: 25m}

  - name: a stale checkpoint
    interval: 1m
    input_series:
      - {series: 'paceline_last_checkpoint_timestamp_seconds{instance="sound"}', values: 0+60x20}
      - {series: 'paceline_start_timestamp_seconds{instance="sound"}', values: 0x20}
      - {series: 'paceline_checkpoint_interval_seconds{instance="sound"}', values: 120x20}
      - {series: 'paceline_start_timestamp_seconds{instance="hourly"}', values: 0x20}
      - {series: 'paceline_checkpoint_interval_seconds{instance="hourly"}', values: 3600x20}
      - {series: 'paceline_last_checkpoint_timestamp_seconds{instance="stale"}', values: 120x20}
      - {series: 'paceline_start_timestamp_seconds{instance="stale"}', values: 0x20}
      - {series: 'paceline_checkpoint_interval_seconds{instance="stale"}', values: 120x20}
      - {series: 'paceline_start_timestamp_seconds{instance="never"}', values: 0x20}
      - {series: 'paceline_checkpoint_interval_seconds{instance="never"}', values: 120x20}
    alert_rule_test:
      - {alertname: PacelineCheckpointStale, eval_time: 9m}
      - alertname: PacelineCheckpointStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: stale, severity: warning}
            exp_annotations: &stale
              summary: The last two checkpoints that were due have not been made.
          - exp_labels: {instance: never, severity: warning}
            exp_annotations: *stale

  - name: skipped updates
    interval: 1m
    input_series:
      - {series: 'paceline_updates_total{instance="rare"}', values: 0+1000x20}
      - {series: 'paceline_updates_not_finite_total{instance="rare"}', values: 0+10x20}
      - {series: 'paceline_updates_total{instance="few"}', values: 0+1x20}
      - {series: 'paceline_updates_not_finite_total{instance="few"}', values: 0x5 3x15}
      - {series: 'paceline_updates_total{instance="kl_stop"}', values: 0+1000x20}
      - {series: 'paceline_updates_skipped_total{instance="kl_stop"}', values: 0+900x20}
      - {series: 'paceline_updates_not_finite_total{instance="kl_stop"}', values: 0x20}
      - {series: 'paceline_updates_total{instance="often"}', values: 0+1000x20}
      - {series: 'paceline_updates_not_finite_total{instance="often"}', values: 0+200x20}
      - {series: 'paceline_updates_total{instance="hidden"}', values: 0+10000x20}
      - {series: 'paceline_updates_not_finite_total{instance="hidden"}', values: 0+200x20}
      - {series: 'paceline_policy_updates_total{instance="hidden",policy="small"}', values: 0+1000x20}
      - {series: 'paceline_policy_updates_not_finite_total{instance="hidden",policy="small"}', values: 0+200x20}
    alert_rule_test:
      - alertname: PacelineUpdatesSkipped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: often, severity: warning}
            exp_annotations: &skipped
              summary: Over one update in twenty is skipped, since its loss or gradient is not finite.
          - exp_labels: {instance: hidden, policy: small, severity: warning}
            exp_annotations: *skipped

  - name: roles that are missing
    interval: 1m
    input_series:
      - {series: 'paceline_learners_up{instance="restarted"}', values: 2x4 0 1 2x14}
      - {series: 'paceline_learners_wanted{instance="restarted"}', values: 2x20}
      - {series: 'paceline_learners_up{instance="no gpu"}', values: 2x4 1x16}
      - {series: 'paceline_learners_wanted{instance="no gpu"}', values: 2x20}
      - {series: 'paceline_workers_up{instance="scaled"}', values: 2x9 4x5 3x5}
      - {series: 'paceline_workers_wanted{instance="scaled"}', values: 4x14 3x6}
      - {series: 'paceline_workers_up{instance="full"}', values: 2x20}
      - {series: 'paceline_workers_wanted{instance="full"}', values: 4x20}
    alert_rule_test:
      - {alertname: PacelineLearnersMissing, eval_time: 6m}
      - alertname: PacelineLearnersMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: no gpu, severity: critical}
            exp_annotations:
              summary: Not all learners have been up for ten minutes, and training needs them all.
      - {alertname: PacelineWorkersMissing, eval_time: 9m}
      - alertname: PacelineWorkersMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: full, severity: warning}
            exp_annotations:
              summary: Fewer workers than are wanted have been up for 15 minutes. The cluster may be full.

  - name: shards that keep failing
    interval: 1m
    input_series:
      - {series: 'paceline_shard_rebuilds_total{instance="one node"}', values: 0x9 4x50}
      - {series: 'paceline_shard_rebuilds_total{instance="resumed"}', values: 0x9 1x9 0x9 1x30}
      - {series: 'paceline_shard_rebuilds_total{instance="too large"}', values: 0x9 1x19 2x19 3x10}
    alert_rule_test:
      - {alertname: PacelineShardsKeepFailing, eval_time: 45m}
      - alertname: PacelineShardsKeepFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {instance: too large, severity: warning}
            exp_annotations: {summary: Shards were lost and rebuilt three times in an hour.}

  - name: simulators that are gone, or keep failing
    interval: 1m
    input_series:
      - {series: 'paceline_simulators_connected{instance="back"}', values: 3x4 0 0 3x14}
      - {series: 'paceline_simulators_connected{instance="gone"}', values: 3x4 0x16}
      - {series: 'paceline_simulators_dropped_total{instance="burst"}', values: 0x7 100x13}
      - {series: 'paceline_simulators_refused_total{instance="burst"}', values: 0x20}
      - {series: 'paceline_simulators_dropped_total{instance="crashing"}', values: 0+2x20}
      - {series: 'paceline_simulators_refused_total{instance="crashing"}', values: 0x20}
      - {series: 'paceline_simulators_dropped_total{instance="old token"}', values: 0x20}
      - {series: 'paceline_simulators_refused_total{instance="old token"}', values: 0+2x20}
    alert_rule_test:
      - {alertname: PacelineNoSimulators, eval_time: 7m}
      - alertname: PacelineNoSimulators
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: gone, severity: warning}
            exp_annotations: {summary: No simulator has been connected for four minutes.}
      - {alertname: PacelineSimulatorsFailing, eval_time: 10m}
      - alertname: PacelineSimulatorsFailing
        eval_time: 19m
        exp_alerts:
          - exp_labels: {instance: crashing, severity: warning}
            exp_annotations: &failing
              summary: Simulators keep being refused, or dropped in mid-episode.
          - exp_labels: {instance: old token, severity: warning}
            exp_annotations: *failing

  - name: a driver that is gone
    interval: 1m
    input_series:
      - {series: 'paceline_run_ended{instance="running"}', values: 0x30}
      - {series: 'paceline_run_ended{instance="finished"}', values: 0x4 1 stale}
      - {series: 'paceline_run_ended{instance="resumed"}', values: 0x4 stale _ _ 0x22}
      - {series: 'paceline_run_ended{instance="killed"}', values: 0x4 stale}
      - {series: 'paceline_run_ended{instance="next run killed"}', values: 0 1 stale 0 0 stale}
    alert_rule_test:
      - {alertname: PacelineDriverGone, eval_time: 9m}
      - alertname: PacelineDriverGone
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: killed, severity: critical}
            exp_annotations: &gone
              summary: The driver has failed, was killed or cannot be reached, and has not come back.
          - exp_labels: {instance: next run killed, severity: critical}
            exp_annotations: *gone
