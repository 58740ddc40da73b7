apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: decode}
      containers:
        - name: kvrelay
          args:
            - decode
            - --port=50071
            - --name=$(POD_NAME)
            # It also bounds the context. Raise the memory below by as much as you raise it.
            - --kv-cache-size=1GB
            - --drain-seconds=20
            # Narrow this to the cluster's pod network. Name it if its addresses are public.
            - --allow-prefill=10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fd00::/8
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 50071}
          # The worker starts one thread for each CPU of its limit.
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}
          # A worker whose engine has died or hangs stays alive and says NOT_SERVING.
          livenessProbe:
            grpc: {port: 8086}
            periodSeconds: 10
            timeoutSeconds: 5
---
# Headless, so that its name resolves to every ready worker.
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: decode}
  ports:
    - {name: grpc, port: 50071, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: decode}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # One stream keeps a worker busy, so this scales early. See components/queue-autoscaling.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
