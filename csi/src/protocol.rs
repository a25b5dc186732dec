//! The code that is generated from `proto/csi.proto`.

tonic::include_proto!("csi.v1");

impl Capabilities {
    pub fn of(numbers: &[i32]) -> Self {
        let capability = |&number| Capability {
            call: Some(Code { number }),
        };
        Self {
            capabilities: numbers.iter().map(capability).collect(),
        }
    }
}
