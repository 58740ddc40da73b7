# Scales workers on the work that they hold, in place of CPU use. Needs Prometheus, and an adapter
# that serves these two gauges through the custom metrics API.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - target: {kind: HorizontalPodAutoscaler, name: prefill}
    patch: |
      - op: replace
        path: /spec/metrics
        value:
          - type: Pods
            pods:
              metric: {name: kvrelay_pending_positions}
              target: {type: AverageValue, averageValue: "512"}
  - target: {kind: HorizontalPodAutoscaler, name: decode}
    patch: |
      - op: replace
        path: /spec/metrics
        value:
          - type: Pods
            pods:
              metric: {name: kvrelay_requests_active}
              target: {type: AverageValue, averageValue: "8"}
