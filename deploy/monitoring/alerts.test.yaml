# promtool test rules deploy/monitoring/alerts.test.yaml
# Each alert is given something that must fire it, beside something that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_active_requests{namespace="lost", instance="a"}', values: 0x5 stale}
      - {series: 'kvrelay_gateway_active_requests{namespace="rolled", instance="b"}', values: 0x5 stale}
      - {series: 'kvrelay_gateway_active_requests{namespace="rolled", instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: KvrelayNoGateway, eval_time: 7m, exp_alerts: []}
      - alertname: KvrelayNoGateway
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: lost}
            exp_annotations:
              summary: No gateway answers Prometheus, though one did within the hour.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_workers{instance="a", role="decode", state="ready"}', values: 0x10}
      - {series: 'kvrelay_gateway_workers{instance="a", role="decode", state="down"}', values: 1x10}
      # Colocated, and so with no prefill worker.
      - {series: 'kvrelay_gateway_workers{instance="b", role="decode", state="ready"}', values: 1x10}
      - {series: 'kvrelay_gateway_workers{instance="b", role="prefill", state="ready"}', values: 0x10}
      - {series: 'kvrelay_gateway_workers{instance="b", role="prefill", state="down"}', values: 0x10}
    alert_rule_test:
      - alertname: KvrelayNoDecodeWorker
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, role: decode, state: ready}
            exp_annotations:
              summary: a has no ready decode worker, and can answer nothing.
      - {alertname: KvrelayWorkerDown, eval_time: 3m, exp_alerts: []}
      - alertname: KvrelayWorkerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, role: decode}
            exp_annotations:
              summary: A decode worker is down. `kvrelay status` gives the reason.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_requests_total{namespace="sick", outcome="stop"}', values: 0+90x20}
      - {series: 'kvrelay_gateway_requests_total{namespace="sick", outcome="unavailable"}', values: 0+10x20}
      - {series: 'kvrelay_gateway_requests_total{namespace="busy", outcome="stop"}', values: 0+39x20}
      - {series: 'kvrelay_gateway_requests_total{namespace="busy", outcome="unavailable"}', values: 0+1x20}
      - {series: 'kvrelay_gateway_requests_total{namespace="busy", outcome="invalid_argument"}', values: 0+40x20}
      - {series: 'kvrelay_gateway_requests_total{namespace="busy", outcome="resource_exhausted"}', values: 0+20x20}
    alert_rule_test:
      - alertname: KvrelayRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: sick}
            exp_annotations:
              summary: 10% of requests fail. Read the gateways' logs.
      - alertname: KvrelayOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: busy}
            exp_annotations:
              summary: 20% of requests are refused for lack of room.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_active_requests{instance="a"}', values: 95x20}
      - {series: 'kvrelay_gateway_max_requests{instance="a"}', values: 100x20}
      - {series: 'kvrelay_gateway_active_requests{instance="b"}', values: 95x20}
      - {series: 'kvrelay_gateway_max_requests{instance="b"}', values: 200x20}
    alert_rule_test:
      - alertname: KvrelayGatewayNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a holds 95% of its limit on requests.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="slow", le="10.0"}', values: 0+90x20}
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="slow", le="25.0"}', values: 0+100x20}
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="quick", le="10.0"}', values: 0+99x20}
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="quick", le="25.0"}', values: 0+100x20}
      - {series: 'kvrelay_gateway_queue_seconds_bucket{namespace="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: KvrelayLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: slow}
            exp_annotations:
              summary: One request in twenty waits over 10 s for a worker. Add workers.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_migrations_total{stage="decode", cause="fault"}', values: 0+1x30}
      # One crash, and a long rolling upgrade.
      - {series: 'kvrelay_gateway_migrations_total{stage="prefill", cause="fault"}', values: 0 0 40x28}
      - {series: 'kvrelay_gateway_migrations_total{stage="prefill", cause="drain"}', values: 0+5x30}
      - {series: 'kvrelay_preemptions_total{instance="a"}', values: 0+1x30}
      - {series: 'kvrelay_preemptions_total{instance="b"}', values: 0 0 9x28}
    alert_rule_test:
      - {alertname: KvrelayRepeatedFailovers, eval_time: 10m, exp_alerts: []}
      - alertname: KvrelayRepeatedFailovers
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, stage: decode}
            exp_annotations:
              summary: Requests keep moving away from failed decode workers.
      - alertname: KvrelayKvPoolTooSmall
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a keeps preempting answers. Raise --kv-cache-size.

  - interval: 1m
    input_series:
      - {series: 'kvrelay_gateway_refusals_total{instance="a", cause="quarantined"}', values: _x20 1x20 2x20}
      - {series: 'kvrelay_gateway_refusals_total{instance="a", cause="invalid"}', values: 0+1x60}
    alert_rule_test:
      - alertname: KvrelayPromptQuarantined
        eval_time: 21m
        exp_alerts: &quarantined
          - exp_labels: {severity: warning, instance: a, cause: quarantined}
            exp_annotations:
              summary: a refuses a prompt that workers died on. Read their logs.
      - {alertname: KvrelayPromptQuarantined, eval_time: 38m, exp_alerts: []}
      - {alertname: KvrelayPromptQuarantined, eval_time: 45m, exp_alerts: *quarantined}

  - interval: 1m
    input_series:
      - {series: 'kvrelay_disk_reads_total{instance="a", result="damaged"}', values: 0+1x30}
      - {series: 'kvrelay_disk_reads_total{instance="a", result="absent"}', values: 0+9x30}
      - {series: 'kvrelay_disk_writes_total{instance="b", result="failed"}', values: 0+1x30}
      - {series: 'kvrelay_disk_writes_total{instance="b", result="dropped"}', values: 0+9x30}
    alert_rule_test:
      - alertname: KvrelayDiskCacheFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, result: damaged}
            exp_annotations:
              summary: a keeps meeting damaged blocks in --kv-disk.
          - exp_labels: {severity: warning, instance: b, result: failed}
            exp_annotations:
              summary: b keeps meeting failed blocks in --kv-disk.
