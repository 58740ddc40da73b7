# Whatever these do not let in is refused. Egress stays open, for DNS and the model's download.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: gateway}
  ingress:
    - ports: [{port: grpc}, {port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: decode
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: decode}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports: [{port: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: prefill}
  ingress:
    # Decode workers fetch KV, and gateways ask for status.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: decode}
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports: [{port: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvrelay}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
