# The dashboard's panels, in order. MINE stands for the labels of the chosen service, and RANGE for the rate interval.
- title: Serving, and the rollout's step
  unit: none
  queries:
    serving: max(rankplane_operator_service_serving{MINE})
    step: max(rankplane_operator_rollout_step{MINE})
- title: Time in phase
  unit: s
  queries:
    "{{phase}} {{reason}}": max by (phase, reason) (rankplane_operator_service_phase_seconds{MINE})
- title: Rollouts in the last day
  unit: none
  queries:
    "{{outcome}}": round(sum by (outcome) (increase(rankplane_operator_rollouts_total{MINE}[1d])))
- title: Gate readings
  unit: none
  queries:
    "{{gate}}": max by (gate) (rankplane_operator_gate_value{MINE})
- title: Gates by verdict
  unit: none
  queries:
    "{{verdict}}": sum by (verdict) (rankplane_operator_gate_verdict{MINE})
- title: Samples behind each gate
  unit: short
  queries:
    "{{gate}}": max by (gate) (rankplane_operator_gate_samples{MINE})
- title: Requests by degradation
  unit: reqps
  queries:
    "{{degradation}}": sum by (degradation) (rate(rankplane_requests_total{MINE}[RANGE]))
- title: Requests by release and experiment
  unit: reqps
  queries:
    "{{release}} {{experiment}}": sum by (release, experiment) (rate(rankplane_requests_total{MINE}[RANGE]))
- title: Errors, missed deadlines and refusals
  unit: reqps
  queries:
    errors: sum(rate(rankplane_errors_total{MINE}[RANGE]))
    missed deadlines: sum(rate(rankplane_missed_deadlines_total{MINE}[RANGE]))
    "{{code}}": sum by (code) (rate(rankplane_refusals_total{MINE}[RANGE]))
- title: Latency, p99
  unit: s
  queries:
    "{{scene}} {{experiment}}": histogram_quantile(0.99, sum by (le, scene, experiment) (rate(rankplane_request_seconds_bucket{MINE}[RANGE])))
- title: Run time by node, p99
  unit: s
  queries:
    "{{scene}} {{node}}": histogram_quantile(0.99, sum by (le, scene, node) (rate(rankplane_node_run_seconds_bucket{MINE, experiment=""}[RANGE])))
- title: Queue delay by pod
  unit: s
  queries:
    "{{pod}}": rankplane_queue_delay_seconds{MINE}
- title: Wait for a worker by node, mean
  unit: s
  queries:
    "{{scene}} {{node}} {{experiment}}": >-
      sum by (scene, node, experiment) (rate(rankplane_node_queue_seconds_sum{MINE}[RANGE]))
      / sum by (scene, node, experiment) (rate(rankplane_node_queue_seconds_count{MINE}[RANGE]))
- title: Candidates that may wait
  unit: short
  queries:
    "{{pod}}": rankplane_overload_limit_candidates{MINE}
- title: Mean prediction
  unit: none
  queries:
    "{{scene}} {{prediction}} {{release}}": >-
      sum by (scene, prediction, release) (rate(rankplane_predictions_sum{MINE, experiment=""}[RANGE]))
      / sum by (scene, prediction, release) (rate(rankplane_predictions_count{MINE, experiment=""}[RANGE]))
- title: Predicted over observed
  unit: none
  queries:
    "{{scene}} {{prediction}} {{release}}": >-
      sum by (scene, prediction, release) (rate(rankplane_feedback_predicted_total{MINE, experiment=""}[15m]))
      / sum by (scene, prediction, release) (rate(rankplane_feedback_observed_total{MINE, experiment=""}[15m]))
- title: Features with the least coverage
  unit: percentunit
  queries:
    "{{node}} {{feature}}": >-
      bottomk(10, 1 - sum by (node, feature) (rate(rankplane_feature_missing_total{MINE, experiment=""}[RANGE]))
      / ignoring (feature) group_left sum by (node) (rate(rankplane_feature_rows_total{MINE, experiment=""}[RANGE])))
- title: Pods by release
  unit: none
  queries:
    "{{release}} {{role}} {{state}}": sum by (release, role, state) (rankplane_release_info{MINE})
- title: Load time, slowest pod
  unit: s
  queries:
    "{{release}} {{phase}}": max by (release, phase) (rankplane_release_load_seconds{MINE})
- title: Memory
  unit: bytes
  queries:
    "{{pod}}": rankplane_memory_bytes{MINE}
    limit: min(rankplane_memory_limit_bytes{MINE})
- title: Late soft nodes
  unit: reqps
  queries:
    "{{scene}} {{node}}": sum by (scene, node) (rate(rankplane_late_nodes_total{MINE}[RANGE]))
- title: Store cache hit rate
  unit: percentunit
  queries:
    "{{store}}": >-
      sum by (store) (rate(rankplane_store_cache_hits_total{MINE}[RANGE]))
      / sum by (store) (rate(rankplane_store_cache_hits_total{MINE}[RANGE]) + rate(rankplane_store_cache_misses_total{MINE}[RANGE]))
- title: Lost from the dump
  unit: ops
  queries:
    dropped: sum(rate(rankplane_dump_dropped_total{MINE}[RANGE]))
    not written: sum(rate(rankplane_dump_failures_total{MINE}[RANGE]))
- title: Update lag
  unit: s
  queries:
    "{{stream}}": max by (stream) (rankplane_update_lag_seconds{MINE})
