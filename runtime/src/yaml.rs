//! The text of a YAML file, and its limits: a few lines of aliases can stand for gigabytes.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_saphyr::granit_parser::ErrorKind;
use serde_saphyr::{Error, ExternalMessageSource};

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "it is nested more than 32 deep, or has more than 50,000 values or 2 MiB of text once its aliases are expanded"
)]
pub struct TooComplex;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not UTF-8 text, nor UTF-16 with a byte order mark")]
pub struct NotText;

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { Err(NotText) } else { Ok(text) }
}

/// A key with nothing after it, as when all below it is commented out, means the default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(yaml: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(yaml)?.unwrap_or_default())
}

/// Templates leave a `---` at the end of a file.
pub fn without_empty_last_documents(text: &str) -> &str {
    let mut end = text.len();
    let mut start = end;
    for line in text.split_inclusive('\n').rev() {
        start -= line.len();
        match line.split('#').next().unwrap_or_default().trim_end() {
            "---" => end = start,
            "" | "..." => {}
            _ => break,
        }
    }
    &text[..end]
}

/// Other faults are left to the real parser, which stops at the same place and can say more.
pub fn check_size(text: &str) -> Result<(), TooComplex> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { max_depth: 32, max_nodes: 50_000, max_total_scalar_bytes: 2 * 1024 * 1024 },
    };
    match serde_saphyr::from_multiple_with_options::<IgnoredAny>(text, options) {
        Err(error) if is_over_a_limit(&error) => Err(TooComplex),
        _ => Ok(()),
    }
}

fn is_over_a_limit(error: &Error) -> bool {
    match error {
        Error::AliasError { error, .. } => is_over_a_limit(error),
        Error::ExternalMessage { source, .. } => matches!(
            source.as_ref(),
            ExternalMessageSource::Parser(cause) if *cause.kind() == ErrorKind::RecursionLimitExceeded
        ),
        Error::Budget { .. }
        | Error::AliasReplayCounterOverflow { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasExpansionLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_where_it_is_said_to_be() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        let values = |count: usize| format!("[{}]", "a,".repeat(count - 1));
        let repeated = |kib: usize| format!("[&a {}, {}]", "b".repeat(kib * 1024 / 8), "*a,".repeat(7));
        for (within, beyond) in [
            (nested(32), nested(33)),
            (nested(32), nested(100_000)),
            (values(50_000), values(50_001)),
            (repeated(2048), repeated(2049)),
        ] {
            assert_eq!(
                (check_size(&within), check_size(&beyond)),
                (Ok(()), Err(TooComplex)),
                "{within:.20}"
            );
        }
    }
}
