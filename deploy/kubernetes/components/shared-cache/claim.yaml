apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvrelay-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
