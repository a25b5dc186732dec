//! The code that is generated from `protocol.proto`.

tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
