# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a stall that becomes a hang alerts; a brief stall and a busy job don't
    interval: 1m
    input_series:
      - series: 'ddpwatch_state{instance="a", state="stalled"}'
        values: 0 1 1 0 0 0
      - series: 'ddpwatch_state{instance="a", state="hung"}'
        values: 0 0 0 1 1 0
      - series: 'ddpwatch_state{instance="b", state="stalled"}'
        values: 0 0 1 1 0 0
      - series: 'ddpwatch_state{instance="c", state="working"}'
        values: 1x5
    alert_rule_test:
      - {alertname: DdpwatchJobStalled, eval_time: 2m, exp_alerts: []}
      - alertname: DdpwatchJobStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The job on a stands still"
              description: "ddpwatch_culprit names the rank. `ddpwatch status` or /status gives the line."
      - {alertname: DdpwatchJobStalled, eval_time: 5m, exp_alerts: []}

  - name: half an hour without progress alerts, unless the job is paused
    interval: 1m
    input_series:
      - series: 'ddpwatch_stall_seconds{instance="a"}'
        values: 0+60x40
      - series: 'ddpwatch_state{instance="a", state="paused"}'
        values: 0x40
      - series: 'ddpwatch_stall_seconds{instance="b"}'
        values: 2000x40
      - series: 'ddpwatch_state{instance="b", state="paused"}'
        values: 1x40
    alert_rule_test:
      - {alertname: DdpwatchNoProgress, eval_time: 30m, exp_alerts: []}
      - alertname: DdpwatchNoProgress
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The job on a has made no progress for 31m 0s"
              description: "A busy job is never ended by default. Set --max-stall if this is too long."

  - name: one restart is news, and three are a loop
    interval: 1m
    input_series:
      - series: 'ddpwatch_restarts_total{instance="a"}'
        values: 0x9 1x19 2x9 3x80
    alert_rule_test:
      - {alertname: DdpwatchJobRestarted, eval_time: 9m, exp_alerts: []}
      - alertname: DdpwatchJobRestarted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations:
              summary: "The job on a was restarted"
              description: "The run's latest incident folder has the verdict."
      - {alertname: DdpwatchJobRestarted, eval_time: 28m, exp_alerts: []}
      - {alertname: DdpwatchRestartLoop, eval_time: 39m, exp_alerts: []}
      - alertname: DdpwatchRestartLoop
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The job on a keeps restarting"
              description: "Three or more restarts in an hour. Compare the incidents for a common rank or node."
      - {alertname: DdpwatchRestartLoop, eval_time: 100m, exp_alerts: []}

  - name: lost time
    interval: 1m
    input_series:
      - series: 'ddpwatch_lost_seconds_total{instance="a"}'
        values: 0+20x60
      - series: 'ddpwatch_lost_seconds_total{instance="b"}'
        values: 0+10x60
    alert_rule_test:
      - {alertname: DdpwatchLosingTime, eval_time: 30m, exp_alerts: []}
      - alertname: DdpwatchLosingTime
        eval_time: 60m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The job on a lost over a quarter of the last hour"
              description: "That counts stalls, crashes and restarts, but not work redone since a checkpoint."

  - name: GPUs
    interval: 1m
    input_series:
      - series: 'ddpwatch_gpu_alarm{instance="a", gpu="0", alarm="gpu_hot"}'
        values: 0x7
      - series: 'ddpwatch_gpu_alarm{instance="a", gpu="1", alarm="gpu_hot"}'
        values: 0 1x6
      - series: 'ddpwatch_gpu_alarm{instance="a", gpu="1", alarm="gpu_throttling"}'
        values: 0 1x6
      - series: 'ddpwatch_gpu_alarm{instance="a", gpu="2", alarm="gpu_fault"}'
        values: 0 0 1 0x4
      - series: 'ddpwatch_gpu_alarm{instance="a", gpu="3", alarm="gpu_unresponsive"}'
        values: 0x3 1x3
    alert_rule_test:
      - {alertname: DdpwatchGpuHot, eval_time: 1m, exp_alerts: []}
      - alertname: DdpwatchGpuHot
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", alarm: gpu_hot, severity: warning}
            exp_annotations:
              summary: "GPU 1 on a is at its temperature limit"
              description: "The limit is the card's own. Check its cooling."
      - {alertname: DdpwatchGpuThrottling, eval_time: 5m, exp_alerts: []}
      - alertname: DdpwatchGpuThrottling
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", alarm: gpu_throttling, severity: warning}
            exp_annotations:
              summary: "GPU 1 on a is throttling"
              description: "Heat or a power brake slows it, and every other rank waits for it."
      - {alertname: DdpwatchGpuBroken, eval_time: 1m, exp_alerts: []}
      - alertname: DdpwatchGpuBroken
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "2", alarm: gpu_fault, severity: critical}
            exp_annotations:
              summary: "GPU 2 on a raised gpu_fault"
              description: "Drain the node, and run `ddpwatch doctor` there."
      - alertname: DdpwatchGpuBroken
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, gpu: "3", alarm: gpu_unresponsive, severity: critical}
            exp_annotations:
              summary: "GPU 3 on a raised gpu_unresponsive"
              description: "Drain the node, and run `ddpwatch doctor` there."

  - name: the watchdog's own health
    interval: 1m
    input_series:
      - series: 'ddpwatch_healthy{instance="a"}'
        values: 1 0
    alert_rule_test:
      - {alertname: DdpwatchStuck, eval_time: 0m, exp_alerts: []}
      - alertname: DdpwatchStuck
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "ddpwatch on a has stopped watching"
              description: "Its own loop is stuck, so a hang would go unnoticed. Training may be unharmed."

  - name: ruined weights alert for the rest of the run, and other alarms for an hour
    interval: 1m
    input_series:
      - series: 'ddpwatch_alarms_total{instance="a", alarm="weights_not_finite"}'
        values: 0 0 1x90
      - series: 'ddpwatch_alarms_total{instance="a", alarm="disk_running_out"}'
        values: 0 0 1x90
    alert_rule_test:
      - {alertname: DdpwatchJobRuined, eval_time: 1m, exp_alerts: []}
      - alertname: DdpwatchJobRuined
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: a, alarm: weights_not_finite, severity: critical}
            exp_annotations:
              summary: "The job on a raised weights_not_finite"
              description: "It goes on, but may learn nothing. `ddpwatch status` or /status gives the fix."
      - alertname: DdpwatchJobAtRisk
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, alarm: disk_running_out, severity: warning}
            exp_annotations:
              summary: "The job on a raised disk_running_out"
              description: "`ddpwatch status` or /status gives the details."
      - {alertname: DdpwatchJobAtRisk, eval_time: 80m, exp_alerts: []}
