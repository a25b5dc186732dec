cluster:
  name: staging
  version: v1.34.3
  image: registry.example/node:v1.34.3
  controlPlane: {replicas: 1, cores: 2, memory: 4Gi}
  pools:
    general: {replicas: 1, cores: 2, memory: 4Gi}
    batch: {replicas: 1, cores: 4, memory: 8Gi}
