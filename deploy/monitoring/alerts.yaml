# Prometheus alert rules. docs/observability.md says what each means.
# Sums keep `namespace`, so that two clusters alert apart. Without that label they are one.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoGateway
        expr: |
          count by (namespace) (last_over_time(kvrelay_gateway_active_requests[1h]))
          unless count by (namespace) (kvrelay_gateway_active_requests)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers Prometheus, though one did within the hour.

      - alert: KvrelayNoDecodeWorker
        expr: kvrelay_gateway_workers{role="decode", state="ready"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no ready decode worker, and can answer nothing."

      # Neither a caller's mistake nor its own deadline is a failure of the service.
      - alert: KvrelayRequestsFailing
        expr: |
          sum by (namespace) (rate(kvrelay_gateway_requests_total{
            outcome=~"unavailable|aborted|internal|unknown|data_loss|failed_precondition"}[5m]))
          / sum by (namespace) (rate(kvrelay_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. Read the gateways' logs."

      - alert: KvrelayWorkerDown
        expr: max by (namespace, role) (kvrelay_gateway_workers{state="down"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} worker is down. `kvrelay status` gives the reason."

      - alert: KvrelayOverloaded
        expr: |
          sum by (namespace) (rate(kvrelay_gateway_requests_total{outcome="resource_exhausted"}[5m]))
          / sum by (namespace) (rate(kvrelay_gateway_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for lack of room."

      - alert: KvrelayGatewayNearlyFull
        expr: kvrelay_gateway_active_requests / kvrelay_gateway_max_requests > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of its limit on requests."

      - alert: KvrelayLongQueue
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, le) (rate(kvrelay_gateway_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for a worker. Add workers.

      # One crash moves many answers at once, so this waits until the window has passed it.
      - alert: KvrelayRepeatedFailovers
        expr: sum by (namespace, stage) (rate(kvrelay_gateway_migrations_total{cause="fault"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep moving away from failed {{ $labels.stage }} workers.

      - alert: KvrelayKvPoolTooSmall
        expr: rate(kvrelay_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting answers. Raise --kv-cache-size."

      # A labelled counter appears with its first event, which `increase` does not see.
      - alert: KvrelayPromptQuarantined
        expr: |
          increase(kvrelay_gateway_refusals_total{cause="quarantined"}[15m]) > 0
          or (kvrelay_gateway_refusals_total{cause="quarantined"} > 0
            unless kvrelay_gateway_refusals_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses a prompt that workers died on. Read their logs."

      - alert: KvrelayDiskCacheFailing
        expr: |
          rate(kvrelay_disk_reads_total{result=~"damaged|failed"}[10m]) > 0
          or rate(kvrelay_disk_writes_total{result="failed"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps meeting {{ $labels.result }} blocks in --kv-disk."
