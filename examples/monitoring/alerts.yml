# Prometheus's rules for the metrics of `marey watch`.
groups:
  - name: marey
    rules:
      - alert: TrainingHangs
        expr: marey_hung == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} hangs. `marey hang` names the ranks that it waits for."
      - alert: TrainingRanOutOfMemory
        expr: marey_out_of_memory == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} ran out of memory. `marey memory` says why."
      - alert: TrainingWillRunOutOfMemory
        expr: marey_steps_until_out_of_memory * marey_step_seconds < 6 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} leaks, and will run out of memory in {{ $value | humanizeDuration }}."
      - alert: TrainingHasAStraggler
        expr: marey_straggler_gain_seconds / ignoring (cause) group_left marey_step_seconds > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} loses {{ $value | humanizePercentage }} of a step to {{ $labels.cause }}."
      - alert: TrainingHasSlowedDown
        expr: marey_step_seconds > 1.2 * quantile_over_time(0.5, marey_step_seconds[2h] offset 15m)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The steps of {{ $labels.run }} take a fifth longer than before. `marey analyze` says what changed."
