//! Prints the CRDs as YAML; `make generate` stores them in `config/crd/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    print!("{}", serde_saphyr::to_string_multiple(&capkv_api::crds())?);
    Ok(())
}
