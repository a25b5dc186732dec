//! A lab of real Kubernetes programs in Linux namespaces, for the demo and the tests.
//! `docs/lab.md` says which parts are real and which are the stand-ins in [`stand_in`].

pub mod api;
pub mod bench;
pub mod clusterctl;
pub mod contract;
pub mod csi;
pub mod demo;
pub mod faults;
pub mod grpc;
pub mod kinds;
pub mod kube_router;
pub mod kube_vip;
pub mod kubevirt;
pub mod launcher;
pub mod management;
pub mod manifest;
pub mod manual;
pub mod metallb;
pub mod network;
pub mod node;
pub mod pki;
pub mod plane;
pub mod process;
pub mod production;
pub mod prometheus;
pub mod reader;
pub mod relay;
pub mod sandbox;
pub mod stand_in;
pub mod suite;
pub mod tenant;
pub mod vm_specs;
pub mod wait;
