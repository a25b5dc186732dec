vars:
- file: targets/{{ target.name }}.yaml
deployments:
- path: namespace
- barrier: true
- path: cluster
commonAnnotations:
  # Cluster API adopts these objects, and Kluctl would otherwise never prune one that has an owner.
  kluctl.io/force-managed: "true"
