const PROTOCOL: &str = "src/servers/autoscaler/protocol.proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTOCOL}");
    let descriptors = protox::compile([PROTOCOL], ["src"])?;
    Ok(tonic_prost_build::configure()
        .build_client(false)
        .btree_map(".")
        .compile_fds(descriptors)?)
}
