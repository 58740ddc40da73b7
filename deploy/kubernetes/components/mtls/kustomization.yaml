# Mutual TLS between the services. Needs the Secret `kvrelay-mtls` with tls.crt, tls.key and ca.crt:
# a certificate for the name `kvrelay`, good for both servers and clients.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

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
            containers:
              - name: kvrelay
                env:
                  - {name: KVRELAY_MTLS_CERT, value: /etc/kvrelay/mtls/tls.crt}
                  - {name: KVRELAY_MTLS_KEY, value: /etc/kvrelay/mtls/tls.key}
                  - {name: KVRELAY_MTLS_CA, value: /etc/kvrelay/mtls/ca.crt}
                volumeMounts:
                  - {name: mtls, mountPath: /etc/kvrelay/mtls, readOnly: true}
            volumes:
              - name: mtls
                secret: {secretName: kvrelay-mtls, defaultMode: 0440}
