//! Writing to the terminal. Tenants and API servers choose much of the text, so all of it is made harmless.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use textwrap::core::{Word, display_width};
use textwrap::{Options, WordSeparator, WordSplitter};

const MAX_CHARACTERS: usize = 2000;
/// However deep a message is indented, it keeps this many columns.
const LEAST_ROOM: usize = 30;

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

/// Harmless text as whole lines that fit the terminal, the first after `lead` and the rest after `indent`.
/// Without a terminal or `COLUMNS` it stays one line, for `grep`.
pub fn paragraph(lead: &str, indent: &str, text: &str) -> String {
    let stated = std::env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok());
    let of_terminal = || terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
    wrap(
        lead,
        indent,
        text,
        stated.or_else(of_terminal).unwrap_or(usize::MAX),
    )
}

fn wrap(lead: &str, indent: &str, text: &str, width: usize) -> String {
    let options = Options::new(width.max(display_width(indent) + LEAST_ROOM))
        .initial_indent(lead)
        .subsequent_indent(indent)
        .word_separator(WordSeparator::Custom(words))
        .word_splitter(WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::fill(text, options) + "\n"
}

/// A command in backticks is one word, so that it can still be copied.
fn words(line: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
    let mut is_quoted = false;
    let ends_word = move |character| {
        is_quoted ^= character == '`';
        character == ' ' && !is_quoted
    };
    Box::new(line.split_inclusive(ends_word).map(Word::from))
}

/// Rows of harmless text in aligned columns, under a heading.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(|title| styled(STRONG, title));
    let rows = || std::iter::once(&heading).chain(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows()
            .map(|row| display_width(&row[column]))
            .max()
            .unwrap_or_default()
    });
    let line = |row: &[String; N]| {
        let pad =
            |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - display_width(cell));
        row.iter()
            .zip(widths)
            .map(pad)
            .collect::<String>()
            .trim_end()
            .to_owned()
            + "\n"
    };
    rows().map(line).collect()
}

/// Prints a report in a format for programs or, with none, as it draws itself.
pub fn report<R: Serialize>(report: &R, format: Option<Format>, draw: fn(&R) -> String) -> Result<()> {
    let text = format.map_or_else(|| Ok(draw(report)), |format| format.render(report))?;
    Ok(print(&text)?)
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
    fn a_long_message_is_wrapped_and_its_command_is_not() {
        let text =
            "The machine waits for an address. Run `kubectl get -n a-namespace ipaddressclaims` to see why";
        let lines = [
            "Next: The machine waits for an",
            "│   address. Run",
            "│   `kubectl get -n a-namespace ipaddressclaims`",
            "│   to see why",
        ];
        assert_eq!(wrap("Next: ", "│   ", text, 36), lines.join("\n") + "\n");
        assert_eq!(wrap("", "  ", text, usize::MAX), format!("{text}\n"));
    }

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
