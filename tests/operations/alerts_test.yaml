# For `promtool test rules`. Each value is a minute.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an outage in mid-incident pages, and clears nothing until a scrape does
    interval: 1m
    input_series:
      - {series: 'up{job="fleetcontrol"}', values: 1 1 1 0x9 1 1}
      - {series: 'fleetcontrol_sweep_age_seconds{job="fleetcontrol"}', values: 1 1 1 stale _x9 1 1}
      - {series: 'fleetcontrol_workers{job="fleetcontrol", scope="fleet", verdict="waiting"}', values: 3 0 0 stale _x9 0 0}
      - {series: 'fleetcontrol_workers{job="fleetcontrol", scope="fleet", verdict="overdue"}', values: 0 3 3 stale _x9 0 0}
    promql_expr_test:
      - {eval_time: 0m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - eval_time: 1m
        expr: *firing
        exp_samples: [&unaccounted {labels: '{alertname="FleetcontrolWorkersUnaccounted"}', value: 1}]
      - eval_time: 12m
        expr: *firing
        exp_samples: [*unaccounted, &absent {labels: '{alertname="FleetcontrolMetricsAbsent"}', value: 1}]
      - {eval_time: 14m, expr: *firing, exp_samples: []}

  - name: a target that was never set up is absent too
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: [*absent]}

  - name: each fault of the machinery fires, and good health does not
    interval: 1m
    input_series:
      - {series: 'up{job="fleetcontrol"}', values: 1x6}
      - {series: 'fleetcontrol_sweep_age_seconds{job="fleetcontrol"}', values: 1 1 1 60 120 1 1}
      - {series: 'fleetcontrol_sweep_failed_steps{job="fleetcontrol"}', values: 0 0 0 0 0 1 1}
      - {series: 'fleetcontrol_oldest_undelivered_seconds{job="fleetcontrol"}', values: 0 5 65 125x3}
      - {series: 'fleetcontrol_failed_fences{job="fleetcontrol"}', values: 0 0 0 1x3}
      - {series: 'fleetcontrol_workers_ahead{job="fleetcontrol"}', values: 0 0 0 1x3}
      - {series: 'fleetcontrol_state{job="fleetcontrol", scope="fleet"}', values: 1x6}
      - {series: 'fleetcontrol_workers{job="fleetcontrol", scope="fleet", verdict="claimed"}', values: 2 2 2 0x3}
      - {series: 'fleetcontrol_doubt{job="fleetcontrol", scope="fleet", cause="backlog"}', values: 0 0 0 1x3}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - eval_time: 4m
        expr: *firing
        exp_samples: &faults
          - {labels: '{alertname="FleetcontrolSweepUnhealthy"}', value: 1}
          - {labels: '{alertname="FleetcontrolNotificationsStuck"}', value: 1}
          - {labels: '{alertname="FleetcontrolFenceFailing"}', value: 1}
          - {labels: '{alertname="FleetcontrolWorkersAhead"}', value: 1}
          - {labels: '{alertname="FleetcontrolHaltReachesNobody"}', value: 1}
          - {labels: '{alertname="FleetcontrolHaltInDoubt"}', value: 1}
      - {eval_time: 6m, expr: *firing, exp_samples: *faults}
