//! Writing to the terminal. Tenants and API servers choose much of the text, so all of it is made harmless.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

const MAX_CHARACTERS: usize = 2000;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const UNKNOWN: Style = AnsiColor::Magenta.on_default();
pub const STRONG: Style = Style::new().bold();

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn render(self, report: &impl Serialize) -> Result<String> {
        let mut value = serde_json::to_value(report)?;
        // JSON escapes only some of the characters that a terminal obeys.
        disarm(&mut value);
        Ok(match self {
            Self::Json => format!("{value:#}\n"),
            Self::Yaml => serde_saphyr::to_string(&value)?,
        })
    }
}

fn disarm(value: &mut Value) {
    match value {
        Value::String(text) => *text = harmless(text),
        Value::Array(items) => items.iter_mut().for_each(disarm),
        Value::Object(fields) => fields.values_mut().for_each(disarm),
        _ => {}
    }
}

/// One line of bounded length, which can neither command a terminal nor reorder what it shows.
pub fn harmless(text: &str) -> String {
    let mut characters = text.chars();
    let replace = |character: char| match character {
        '\n' | '\t' | '\u{2028}' | '\u{2029}' => ' ',
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
            char::REPLACEMENT_CHARACTER
        }
        control if control.is_control() => char::REPLACEMENT_CHARACTER,
        other => other,
    };
    let mut line: String = characters.by_ref().take(MAX_CHARACTERS).map(replace).collect();
    line.extend(characters.next().map(|_| '…'));
    line
}

pub fn styled(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", harmless(text))
}

/// Styles are dropped unless standard output is a terminal that wants them.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = anstream::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// A line on standard error. There is nowhere to report that this failed.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_format_lets_text_command_a_terminal() {
        let hostile = "a\u{1b}[2J\u{9b}b\r\n\u{7f}\u{202e}é";
        assert_eq!(harmless(hostile), "a�[2J�b� ��é");
        for format in [Format::Json, Format::Yaml] {
            let text = format
                .render(&serde_json::json!({ "lines": [{ "message": hostile }] }))
                .unwrap();
            assert!(text.contains(&harmless(hostile)), "{text}");
        }
        assert_eq!(harmless(&"é".repeat(9999)).chars().count(), MAX_CHARACTERS + 1);
    }
}
