apiVersion: v1
kind: Namespace
metadata:
  name: capk-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
