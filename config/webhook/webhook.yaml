apiVersion: v1
kind: Service
metadata:
  name: capk-webhook-service
spec:
  selector:
    app.kubernetes.io/name: capkv-provider
  ports:
  - {port: 443, targetPort: webhook}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: capk-selfsigned-issuer
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: capk-serving-cert
spec:
  issuerRef: {kind: Issuer, name: capk-selfsigned-issuer}
  secretName: capk-webhook-service-cert
  dnsNames: [capk-webhook-service.capk-system.svc]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: capk-validating-webhook-configuration
  annotations:
    cert-manager.io/inject-ca-from: capk-system/capk-serving-cert
webhooks:
- name: validation.kubevirtmachinetemplate.infrastructure.cluster.x-k8s.io
  admissionReviewVersions: [v1]
  failurePolicy: Fail
  sideEffects: None
  clientConfig:
    service:
      name: capk-webhook-service
      namespace: capk-system
      path: /validate-infrastructure-cluster-x-k8s-io-v1alpha1-kubevirtmachinetemplate
  rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    apiVersions: [v1alpha1]
    resources: [kubevirtmachinetemplates]
    operations: [UPDATE]
