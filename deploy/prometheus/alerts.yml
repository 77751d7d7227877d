# See docs/reference/telemetry.md for the metrics. These rules expect a scrape job named `callboard`.
groups:
  - name: callboard
    rules:
      - alert: CallboardGatewayDown
        expr: up{job="callboard"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics, so no other alert can fire."
          action: Check the gateway, and that it reaches NATS.

      - alert: CallboardProblem
        expr: max by (team, kind, subject) (callboard_problem) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The team has a problem: {{ $labels.kind }} {{ $labels.subject }}."
          action: Run `callboard health` for the cause and the cure.

      - alert: CallboardActorDown
        expr: max by (team, actor) (callboard_replicas) == 0
        for: 2m  # longer than a drain and a restart
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.actor }} has no replica."
          action: Start one. Its work is kept in its inbox.

      - alert: CallboardQueueBacklog
        expr: max by (team, actor) (callboard_queue_depth) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages wait for {{ $labels.actor }}."
          action: Add a replica, or raise its concurrency.

      - alert: CallboardTasksFailing
        expr: >-
          sum by (team, flow) (rate(callboard_tasks_total{status="failed"}[15m]))
          / sum by (team, flow) (rate(callboard_tasks_total[15m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tasks of {{ $labels.flow }} fail."
          action: Run `callboard tasks --status failed`, then `callboard show ID`.

      # An open breaker turns half-open for each trial, which must not reset the clock.
      - alert: CallboardBreakerOpen
        expr: max by (team, breaker) (callboard_breaker_state) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The breaker of {{ $labels.breaker }} has not closed."
          action: Check what it guards. Calls fail or go to fallbacks meanwhile.

      # An actor may have had no series before its first dead letter.
      - alert: CallboardDeadLetters
        expr: >-
          max by (team, actor) (callboard_dead_letters) > 0
          unless max by (team, actor) (callboard_dead_letters)
          <= max by (team, actor) (last_over_time(callboard_dead_letters[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.actor }} has refused a message."
          action: Run `callboard health` for the reason.

      - alert: CallboardApprovalsWaiting
        expr: max by (team) (callboard_waiting_approvals) > 0
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: The list of approvals has not been empty for four hours.
          action: Run `callboard approvals`.

      - alert: CallboardSpendHigh
        expr: sum by (team) (increase(callboard_cost_usd_total[1h])) > 10
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.2f" }} USD was spent in an hour.'
          action: See which agent spent it, and check the team's budget.
