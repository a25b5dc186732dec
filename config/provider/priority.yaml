# Keeps capkv's Pods among the last that a host under pressure evicts. They never take a VM's place.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: capk-controllers
value: 1000000
preemptionPolicy: Never
description: capkv's provider and cloud controller managers
