//! Command lines as the Go programs' Deployments write them.

use std::ffi::OsString;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Parser};
use jiff::SignedDuration;

/// Flags of the Go programs that are accepted and change nothing.
pub struct Ignored {
    /// Those that take a value, separated by spaces.
    pub options: &'static str,
    /// The booleans, separated by spaces.
    pub switches: &'static str,
}

/// The logging library's flags, which every Go program for Kubernetes has.
const KLOG: Ignored = Ignored {
    options: "log-backtrace-at log-dir log-file log-file-max-size log-flush-frequency \
              log-json-info-buffer-size log-text-info-buffer-size stderrthreshold vmodule",
    switches: "add-dir-header alsologtostderr log-json-split-stream log-text-split-stream logtostderr \
               one-output skip-headers skip-log-headers",
};

#[derive(Debug)]
pub struct Parsed<F> {
    pub flags: F,
    ignored: Vec<&'static str>,
}

impl<F> Parsed<F> {
    pub(crate) fn warn_of_ignored(&self) {
        for flag in &self.ignored {
            tracing::warn!(flag = format!("--{flag}"), "this flag has no effect in capkv");
        }
    }
}

pub fn parse<F: Parser>(
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ignored: &Ignored,
) -> Result<Parsed<F>, clap::Error> {
    let options = [ignored.options, KLOG.options]
        .into_iter()
        .flat_map(str::split_whitespace);
    let switches = [ignored.switches, KLOG.switches]
        .into_iter()
        .flat_map(str::split_whitespace);
    let hidden = |name: &'static str| Arg::new(name).long(name).hide(true);
    let matches = F::command()
        .args_override_self(true)
        .args(
            options
                .clone()
                .map(|name| hidden(name).allow_negative_numbers(true)),
        )
        .args(switches.clone().map(|name| switch(hidden(name))))
        .try_get_matches_from(arguments.into_iter().map(|argument| with_dashes(argument.into())))?;
    let ignored = options
        .chain(switches)
        .filter(|name| matches.contains_id(name))
        .collect();
    Ok(Parsed {
        flags: F::from_arg_matches(&matches)?,
        ignored,
    })
}

/// Makes a flag a Go boolean: `--flag`, `--flag=true` or `--flag=false`.
pub fn switch(flag: Arg) -> Arg {
    flag.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(clap::builder::BoolishValueParser::new())
}

/// The text of a usage error on one line, or `None` if it is really a request for help or the version.
pub(crate) fn one_line(error: &clap::Error) -> Option<String> {
    if matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion) {
        return None;
    }
    let text = error.to_string();
    let lines = text
        .lines()
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    Some(
        lines
            .flat_map(str::split_whitespace)
            .collect::<Vec<_>>()
            .join(" "),
    )
}

/// Parses a positive duration such as `15s` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text
        .parse::<SignedDuration>()
        .ok()
        .and_then(|signed| Duration::try_from(signed).ok());
    parsed
        .filter(|duration| !duration.is_zero() && duration.as_secs() <= 86_400)
        .ok_or_else(|| "expected a duration above zero and up to a day, such as 15s or 1m30s".into())
}

/// Where to listen, if at all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub Option<SocketAddr>);

/// Parses `host:port`, `:port` for every address, or `0` for nowhere.
pub fn listen(text: &str) -> Result<Listen, String> {
    let address = match text.strip_prefix(':') {
        _ if text.is_empty() || text == "0" => return Ok(Listen(None)),
        Some(port) => port
            .parse::<u16>()
            .ok()
            .map(|port| (Ipv6Addr::UNSPECIFIED, port).into()),
        None => text
            .to_socket_addrs()
            .ok()
            .and_then(|mut addresses| addresses.next()),
    };
    address
        .map(|address| Listen(Some(address)))
        .ok_or_else(|| "expected host:port, :port or 0".into())
}

/// To the Go programs, `_` and `-` in a flag's name are the same.
fn with_dashes(argument: OsString) -> OsString {
    match argument.to_str() {
        Some(text) if text.starts_with("--") => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            format!("{}{value}", name.replace('_', "-")).into()
        }
        _ => argument,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Parser)]
    #[command(mut_arg("is_on", switch))]
    struct Flags {
        #[arg(long, default_value = "true")]
        is_on: bool,
        #[arg(long, default_value = "")]
        some_name: String,
    }

    fn parsed(line: &str) -> Result<Parsed<Flags>, clap::Error> {
        parse(
            format!("program {line}").split_whitespace(),
            &Ignored {
                options: "old",
                switches: "gone",
            },
        )
    }

    #[test]
    fn go_spellings_are_understood() {
        assert!(!parsed("--is_on=false").unwrap().flags.is_on);
        assert!(parsed("--is-on=0 --is-on").unwrap().flags.is_on);
        assert_eq!(parsed("--some_name=a_b").unwrap().flags.some_name, "a_b");
        assert_eq!(parsed("--some_name a_b").unwrap().flags.some_name, "a_b");
    }

    #[test]
    fn ignored_flags_are_listed_once() {
        assert_eq!(
            parsed("--old 1 --gone --old=-1 --log_dir=x").unwrap().ignored,
            ["old", "log-dir", "gone"]
        );
    }

    #[test]
    fn an_unknown_flag_is_named_on_one_line() {
        let line = one_line(&parsed("--some-nam=x").unwrap_err()).unwrap();
        assert!(
            line.contains("'--some-nam'") && line.contains("--some-name") && !line.contains('\n'),
            "{line}"
        );
    }

    #[test]
    fn durations_and_addresses() {
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("1.5s"), Ok(Duration::from_millis(1500)));
        assert!(
            ["15", "-1s", "0s", "soon", "9999999h"]
                .iter()
                .all(|bad| duration(bad).is_err())
        );
        assert_eq!(listen(":9440"), Ok(Listen("[::]:9440".parse().ok())));
        assert_eq!(listen("0"), Ok(Listen(None)));
        assert!(listen("9440").is_err() && listen(":99999").is_err());
    }
}
