//! Kubernetes quantities, such as `500m` and `4Gi`.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A count or a number of bytes, read from a quantity. One that is missing or cannot be read is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Amount(pub u64);

impl Amount {
    pub fn of(value: &Value) -> Self {
        Self(text(value).and_then(|text| parse(&text)).unwrap_or_default() as u64)
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self::of(&Value::deserialize(input)?))
    }
}

/// The value of a quantity above zero.
pub fn parse(text: &str) -> Option<f64> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    let (digits, suffix) = unsigned.split_at(
        unsigned
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(unsigned.len()),
    );
    let power = |suffixes: &[&str]| {
        suffixes
            .iter()
            .position(|known| *known == suffix)
            .map(|at| at as i32)
    };
    // Scaling in the text keeps 3000m at exactly 3.
    let scaled = |exponent: i32| format!("{digits}e{exponent}").parse::<f64>().ok();
    let value = match (power(&BINARY), power(&DECIMAL)) {
        (Some(power), _) => scaled(0)? * 1024_f64.powi(power + 1),
        (_, Some(power)) => scaled(3 * (power - 3))?,
        _ => scaled(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)?,
    };
    (value > 0.0 && value < i64::MAX as f64).then_some(value)
}

/// The text of a quantity that JSON gives as a string or as a number.
pub fn text(value: &Value) -> Option<String> {
    let text = value
        .as_str()
        .map(Into::into)
        .or(value.as_number().map(ToString::to_string))?;
    parse(&text).map(|_| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_and_nothing_else() {
        for (text, value) in [
            ("2", 2.0),
            ("+.5", 0.5),
            ("3000m", 3.0),
            ("1.5Ki", 1536.0),
            ("2k", 2e3),
            ("1e3", 1e3),
            ("1E", 1e18),
        ] {
            assert_eq!(parse(text), Some(value), "{text}");
        }
        for text in [
            "", "0", "-1", "Gi", "1GB", "1.2.3", "1e", "1e400", "9Ei", " 1", "inf", "1é",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn fuzz_quantities() {
        capkv_fuzz::run(&["1500m", "32Gi", "1.5e3", "+12.25k"], |input| {
            let text = String::from_utf8_lossy(input);
            let Some(value) = parse(&text) else { return false };
            assert!(
                value > 0.0
                    && value.is_finite()
                    && text
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
            );
            true
        });
    }
}
