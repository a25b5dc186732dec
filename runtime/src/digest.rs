//! Stable values derived from names and contents.

use aws_lc_rs::digest::{Context, SHA256};

pub fn bytes(parts: &[&[u8]]) -> Vec<u8> {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    context.finish().as_ref().to_vec()
}

pub fn hex(parts: &[&[u8]], digits: usize) -> String {
    bytes(parts)
        .iter()
        .take(digits / 2)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
