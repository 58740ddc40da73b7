# One volume for all pods. The first exports the model while the others wait on its file lock, and
# later pods start from the finished bundle. Needs a storage class that offers ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - claim.yaml

patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            volumes:
              - name: cache
                emptyDir: null
                persistentVolumeClaim: {claimName: kvrelay-cache}
