//! Structured logs on standard error.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{Targets, filter_fn};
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
    pub(crate) fn init(&self, traces: Option<&SdkTracerProvider>) {
        // Libraries stay silent at every level: kube logs whole responses, Secrets included.
        let level = if self.verbosity >= 4 {
            Level::DEBUG
        } else {
            Level::INFO
        };
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false);
        let lines = match self.logging_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        };
        // A span that never ends, such as a tenant's, would gather events for ever.
        let is_traced = filter_fn(|span| span.target().starts_with("capkv") && span.name() != "tenant");
        let spans = traces.map(|provider| {
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("capkv"))
                .with_filter(is_traced)
        });
        tracing_subscriber::registry()
            .with(lines.with_filter(Targets::new().with_target("capkv", level)))
            .with(spans)
            .init();
    }
}
