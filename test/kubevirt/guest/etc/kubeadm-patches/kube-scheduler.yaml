# A probe every second would be much of this guest's work.
spec:
  containers:
  - name: kube-scheduler
    livenessProbe: {periodSeconds: 60}
    readinessProbe: {periodSeconds: 20}
