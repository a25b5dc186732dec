apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
- target: {kind: KubevirtCluster}
  patch: |
    - op: add
      path: /spec/infraClusterSecretRef
      value:
        name: ${INFRA_SECRET_NAME:=external-infra-kubeconfig}
        namespace: ${INFRA_SECRET_NAMESPACE:=${NAMESPACE}}
