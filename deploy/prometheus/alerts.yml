groups:
  - name: paceline
    rules:
      - alert: PacelineStalled
        expr: time() - paceline_last_progress_timestamp_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No step was sampled and no update made for five minutes.

      # Against the rows earned, which allow for warm-up and for a change of intensity. Over only a
      # few updates, rounding alone would be off by this much. Each policy is checked alone, since a
      # sum could hide one; `or` adds the run's own series where no policy's fires.
      - alert: PacelineRatioOffTarget
        expr: >-
          abs(1 - increase(paceline_policy_steps_trained_total[15m])
          / (increase(paceline_policy_rows_earned_total[15m])
          > ignoring (policy) group_left () 20 * paceline_batch_rows)) > 0.2
          or ignoring (policy)
          abs(1 - increase(paceline_steps_trained_total[15m])
          / (increase(paceline_rows_earned_total[15m]) > 20 * paceline_batch_rows)) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rows trained and rows earned have differed by over a fifth for ten minutes.

      # Occasions are counted, since one lost node restarts all its workers at once.
      - alert: PacelineRestartLoop
        expr: >-
          changes(paceline_restarts_total[15m]) >= 4
          or changes(paceline_start_timestamp_seconds[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Roles, or the driver itself, keep restarting.

      - alert: PacelineCheckpointStale
        expr: >-
          time() - (paceline_last_checkpoint_timestamp_seconds or paceline_start_timestamp_seconds)
          > 2 * paceline_checkpoint_interval_seconds + 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The last two checkpoints that were due have not been made.

      # Not paceline_updates_skipped_total, which also counts what kl_stop leaves out on purpose.
      - alert: PacelineUpdatesSkipped
        expr: >-
          (increase(paceline_policy_updates_not_finite_total[15m]) >= 10)
          / increase(paceline_policy_updates_total[15m]) > 0.05
          or ignoring (policy)
          (increase(paceline_updates_not_finite_total[15m]) >= 10)
          / increase(paceline_updates_total[15m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over one update in twenty is skipped, since its loss or gradient is not finite.

      - alert: PacelineLearnersMissing
        expr: paceline_learners_up < paceline_learners_wanted
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Not all learners have been up for ten minutes, and training needs them all.

      # An autoscaler gets this long to bring a node.
      - alert: PacelineWorkersMissing
        expr: paceline_workers_up < paceline_workers_wanted
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Fewer workers than are wanted have been up for 15 minutes. The cluster may be full.

      # A shard that outgrows its memory is lost too seldom for PacelineRestartLoop. Occasions are
      # counted as there, but not the counter's return to 0 with a new driver.
      - alert: PacelineShardsKeepFailing
        expr: >-
          changes(paceline_shard_rebuilds_total[1h]) - resets(paceline_shard_rebuilds_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Shards were lost and rebuilt three times in an hour.

      - alert: PacelineNoSimulators
        expr: max_over_time(paceline_simulators_connected[1m]) == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: No simulator has been connected for four minutes.

      # Simulators may come and go, and one burst is over before this fires.
      - alert: PacelineSimulatorsFailing
        expr: >-
          increase(paceline_simulators_refused_total[5m])
          + increase(paceline_simulators_dropped_total[5m]) >= 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Simulators keep being refused, or dropped in mid-episode.

      # A driver whose run has finished or was stopped waits for a last scrape, which finds 1.
      - alert: PacelineDriverGone
        expr: last_over_time(paceline_run_ended[6h]) == 0 unless paceline_run_ended
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The driver has failed, was killed or cannot be reached, and has not come back.
