apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: prefill}
      containers:
        - name: kvrelay
          args:
            - prefill
            - --port=50061
            - --name=$(POD_NAME)
            # A prompt that it cannot hold is left to a decode worker.
            - --kv-cache-size=512MB
            - --drain-seconds=20
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 50061}
          # The worker starts one thread for each CPU of its limit.
          resources:
            requests: {cpu: "2", memory: 2560Mi}
            limits: {cpu: "2", memory: 2560Mi}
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
  name: prefill
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: prefill}
  ports:
    - {name: grpc, port: 50061, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: prefill}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
