//! Says what was done, in the log and as a Kubernetes Event, without holding up the reconciler.

use capkv_api::meta::Meta;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;
use tokio::sync::mpsc;

use super::pass::{Pass, Shared};
use crate::client::{Client, Kind};

/// Events are a courtesy, so a backlog beyond this is dropped rather than held in memory.
const BACKLOG: usize = 1024;
const SENDERS: usize = 4;

pub struct Events {
    component: &'static str,
    outbox: mpsc::Sender<Box<Event>>,
    /// The warnings that still hold, by the object's UID, reason and message.
    current_warnings: Shared<[String; 3], ()>,
}

impl Events {
    /// Also returns the future that delivers them, which must run beside the controllers.
    pub fn new(client: &Client, component: &'static str) -> (Self, impl Future<Output = ()>) {
        let (outbox, mut inbox) = mpsc::channel::<Box<Event>>(BACKLOG);
        let queued = futures::stream::poll_fn(move |context| inbox.poll_recv(context));
        let delivery = queued.for_each_concurrent(SENDERS, async |event| {
            if let Err(error) = client.create::<Event>(event.ns(), &event).await {
                tracing::debug!(error = error.to_string(), "dropped an Event");
                // A namespace that is being deleted refuses them too.
                if error.is_forbidden() && error.to_string().contains("cannot create resource") {
                    client.warn_of_missing("create events", "what would be an Event is only in this log");
                }
            }
        });
        (
            Self {
                component,
                outbox,
                current_warnings: Shared::default(),
            },
            delivery,
        )
    }

    pub fn normal(&self, object: &impl Kind, reason: &str, message: &str) {
        tracing::info!(reason, detail = message);
        self.send(object, "Normal", reason, message);
    }

    pub fn warning(&self, object: &impl Kind, reason: &str, message: &str) {
        tracing::warn!(reason, detail = message);
        self.send(object, "Warning", reason, message);
    }

    /// As [`Self::warning`], but says nothing if the last pass over the object gave the same warning.
    pub fn warn_once(&self, pass: &Pass, object: &impl Kind, reason: &str, message: &str) {
        let warning = [object.unique_id(), reason, message].map(String::from);
        self.current_warnings
            .get_or_start(pass, warning, || self.warning(object, reason, message));
    }

    fn send(&self, object: &impl Kind, severity: &str, reason: &str, message: &str) {
        let now = Some(Time(Timestamp::now()));
        let involved_object = object.object_ref(&());
        let generate_name = involved_object.name.as_ref().map(|name| format!("{name}-"));
        let namespace = involved_object
            .namespace
            .clone()
            .unwrap_or_else(|| "default".into());
        let event = Event {
            metadata: ObjectMeta {
                generate_name,
                namespace: Some(namespace),
                ..ObjectMeta::default()
            },
            involved_object,
            type_: Some(severity.to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message[..message.floor_char_boundary(1024)].to_owned()),
            source: Some(EventSource {
                component: Some(self.component.to_owned()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        let _ = self.outbox.try_send(Box::new(event));
    }
}
