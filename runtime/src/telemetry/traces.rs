//! Exports spans over OTLP/gRPC, if the standard `OTEL_*` variables ask for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use opentelemetry::KeyValue;
use opentelemetry_otlp::WithTonicConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

/// Call this inside the runtime, which carries the exports.
pub fn start(program: &str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let (endpoint, exporter) = (exporter_setting("ENDPOINT"), setting("OTEL_TRACES_EXPORTER"));
    let is_disabled = setting("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_disabled
        || exporter
            .as_deref()
            .map_or(endpoint.is_none(), |name| name == "none")
    {
        return Ok(None);
    }
    ensure!(
        exporter.is_none_or(|name| name == "otlp"),
        "OTEL_TRACES_EXPORTER must be otlp or none"
    );
    ensure!(
        exporter_setting("PROTOCOL").is_none_or(|name| name == "grpc"),
        "OTEL_EXPORTER_OTLP_PROTOCOL must be grpc"
    );
    let mut builder = opentelemetry_otlp::SpanExporter::builder().with_tonic();
    if endpoint.is_some_and(|url| !url.starts_with("http://")) {
        builder = builder.with_tls_config(tls()?);
    }
    let exporter = Complaining {
        inner: builder.build()?,
        is_failing: AtomicBool::new(false),
    };
    let mut resource =
        Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let is_named = setting("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
    if setting("OTEL_SERVICE_NAME").is_none() && !is_named {
        resource = resource.with_service_name(program.to_owned());
    }
    Ok(Some(
        SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build(),
    ))
}

pub async fn flush(provider: SdkTracerProvider) {
    // It blocks, and the export that it waits for needs this thread.
    let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_DEADLINE)).await;
}

fn tls() -> anyhow::Result<ClientTlsConfig> {
    let read = |name| {
        let file = exporter_setting(name)
            .map(|path| std::fs::read(&path).with_context(|| format!("cannot read {path}")));
        file.transpose()
    };
    let tls = match read("CERTIFICATE")? {
        Some(authority) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    Ok(match read("CLIENT_CERTIFICATE")?.zip(read("CLIENT_KEY")?) {
        Some((certificate, key)) => tls.identity(Identity::from_pem(certificate, key)),
        None => tls,
    })
}

fn exporter_setting(name: &str) -> Option<String> {
    setting(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| setting(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Says when exports begin to fail, which the SDK keeps to itself.
#[derive(Debug)]
struct Complaining {
    inner: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Complaining {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.inner.export(batch).await;
        if let (false, Err(error)) = (
            self.is_failing.swap(outcome.is_err(), Ordering::Relaxed),
            &outcome,
        ) {
            tracing::warn!(error = error.to_string(), "cannot export traces");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
