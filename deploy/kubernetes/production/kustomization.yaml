# The base with every component. Copy this folder, and keep what your cluster can support.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvrelay

resources:
  - ../base

components:
  - ../components/mtls
  - ../components/shared-cache
  - ../components/queue-autoscaling

images:
  - {name: kvrelay, newName: registry.example.com/kvrelay}
