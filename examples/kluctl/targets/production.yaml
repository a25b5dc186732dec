cluster:
  name: production
  version: v1.34.3
  image: registry.example/node:v1.34.3
  controlPlane: {replicas: 3, cores: 4, memory: 8Gi}
  pools:
    general: {replicas: 3, cores: 4, memory: 16Gi}
    batch: {replicas: 2, cores: 16, memory: 32Gi}
    database: {replicas: 2, cores: 8, memory: 64Gi}
