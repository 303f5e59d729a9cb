# Send these by a route that does not depend on fleetcontrol: most say that it cannot page you itself.
groups:
  - name: fleetcontrol
    rules:
      - alert: FleetcontrolMetricsAbsent
        expr: |
          max by (job) (up{job=~"fleetcontrol.*"}) unless on (job) fleetcontrol_sweep_age_seconds
          or absent(up{job=~"fleetcontrol.*"})
        for: 1m
        labels: {severity: page}
        annotations:
          summary: fleetcontrol or its database is down, or the token was refused. A stop may not go out.

      - alert: FleetcontrolWorkersUnaccounted
        # The second line keeps it firing while the metrics are absent, or an outage would send an all-clear.
        expr: |
          sum by (job, scope) (max by (job, scope, verdict) (fleetcontrol_workers{verdict=~"overdue|contradicted"})) > 0
          or max by (job, scope) (ALERTS{alertname="FleetcontrolWorkersUnaccounted"}) unless on (job) fleetcontrol_sweep_age_seconds
        labels: {severity: page}
        annotations:
          summary: Workers in {{ $labels.scope }} are overdue, or acted after the halt.

      - alert: FleetcontrolHaltReachesNobody
        expr: max by (job) (fleetcontrol_state) > 0 and sum by (job) (fleetcontrol_workers{verdict!="running"}) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A halt is in force, but no halted worker is known. That is no all-clear.

      - alert: FleetcontrolHaltInDoubt
        expr: fleetcontrol_doubt > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The counts for {{ $labels.scope }} are no all-clear ({{ $labels.cause }}). See its board.

      - alert: FleetcontrolSweepUnhealthy
        expr: max by (job) (fleetcontrol_sweep_age_seconds) > 30 or max by (job) (fleetcontrol_sweep_failed_steps) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The sweep has stalled or is failing, so schedules, pages and fences may not happen.

      - alert: FleetcontrolNotificationsStuck
        expr: max by (job) (fleetcontrol_oldest_undelivered_seconds) > 120
        labels: {severity: page}
        annotations:
          summary: A notification has been undelivered for more than two minutes.

      - alert: FleetcontrolFenceFailing
        expr: max by (job) (fleetcontrol_failed_fences) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A credential could not be fenced or lifted. Do it by hand.

      - alert: FleetcontrolWorkersAhead
        expr: max by (job) (fleetcontrol_workers_ahead) > 0
        labels: {severity: page}
        annotations:
          summary: A worker knows an epoch that the database never published, so a halt may have been lost.
