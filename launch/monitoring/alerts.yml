# Prometheus alert rules for `ddpwatch --metrics`. Test them with: promtool test rules alerts.test.yml
groups:
  - name: ddpwatch
    rules:
      - alert: DdpwatchJobStalled
        # Apart, they would each start the `for` again as a stall turns into a hang.
        expr: sum without (state) (ddpwatch_state{state=~"stalled|hung"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The job on {{ $labels.instance }} stands still"
          description: "ddpwatch_culprit names the rank. `ddpwatch status` or /status gives the line."

      - alert: DdpwatchNoProgress
        expr: ddpwatch_stall_seconds > 1800 unless ignoring (state) ddpwatch_state{state="paused"} == 1
        labels:
          severity: warning
        annotations:
          summary: "The job on {{ $labels.instance }} has made no progress for {{ $value | humanizeDuration }}"
          description: "A busy job is never ended by default. Set --max-stall if this is too long."

      - alert: DdpwatchJobRestarted
        expr: increase(ddpwatch_restarts_total[15m]) > 0
        labels:
          severity: info
        annotations:
          summary: "The job on {{ $labels.instance }} was restarted"
          description: "The run's latest incident folder has the verdict."

      - alert: DdpwatchRestartLoop
        # increase() extrapolates, so two restarts can read as a little more.
        expr: increase(ddpwatch_restarts_total[1h]) > 2.5
        labels:
          severity: critical
        annotations:
          summary: "The job on {{ $labels.instance }} keeps restarting"
          description: "Three or more restarts in an hour. Compare the incidents for a common rank or node."

      - alert: DdpwatchLosingTime
        expr: increase(ddpwatch_lost_seconds_total[1h]) > 900
        labels:
          severity: warning
        annotations:
          summary: "The job on {{ $labels.instance }} lost over a quarter of the last hour"
          description: "That counts stalls, crashes and restarts, but not work redone since a checkpoint."

      - alert: DdpwatchJobRuined
        expr: ddpwatch_alarms_total{alarm=~"replicas_diverged|weights_not_finite|steps_skipped"} > 0
        labels:
          severity: critical
        annotations:
          summary: "The job on {{ $labels.instance }} raised {{ $labels.alarm }}"
          description: "It goes on, but may learn nothing. `ddpwatch status` or /status gives the fix."

      - alert: DdpwatchJobAtRisk
        expr: increase(ddpwatch_alarms_total{alarm=~"slowdown_detected|.*_running_out"}[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The job on {{ $labels.instance }} raised {{ $labels.alarm }}"
          description: "`ddpwatch status` or /status gives the details."

      - alert: DdpwatchGpuHot
        expr: ddpwatch_gpu_alarm{alarm="gpu_hot"} == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is at its temperature limit"
          description: "The limit is the card's own. Check its cooling."

      - alert: DdpwatchGpuThrottling
        expr: ddpwatch_gpu_alarm{alarm="gpu_throttling"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is throttling"
          description: "Heat or a power brake slows it, and every other rank waits for it."

      - alert: DdpwatchGpuBroken
        expr: ddpwatch_gpu_alarm{alarm=~"gpu_fault|gpu_unresponsive"} == 1
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} raised {{ $labels.alarm }}"
          description: "Drain the node, and run `ddpwatch doctor` there."

      - alert: DdpwatchStuck
        expr: ddpwatch_healthy == 0
        labels:
          severity: warning
        annotations:
          summary: "ddpwatch on {{ $labels.instance }} has stopped watching"
          description: "Its own loop is stuck, so a hang would go unnoticed. Training may be unharmed."
