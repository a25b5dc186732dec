//! Structured logs on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct LogFlags {
    /// Format of log lines
    #[arg(long, value_enum, default_value = "text", value_name = "FORMAT")]
    logging_format: Format,
    /// Verbosity; 4 and above add debug lines
    #[arg(short = 'v', long = "v", default_value_t = 0, value_name = "LEVEL")]
    verbosity: u32,
}

impl LogFlags {
    pub(crate) fn init(&self) {
        // Libraries stay silent at every level: kube logs whole responses, Secrets included.
        let level = if self.verbosity >= 4 { Level::DEBUG } else { Level::INFO };
        let logs = tracing_subscriber::registry().with(Targets::new().with_target("capkv", level));
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        match self.logging_format {
            Format::Text => logs.with(lines).init(),
            Format::Json => logs.with(lines.json().flatten_event(true).with_span_list(false)).init(),
        }
    }
}
