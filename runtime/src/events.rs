//! Says what was done, in the log and as a Kubernetes Event, without holding up the reconciler.

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;
use tokio::sync::mpsc;

use crate::client::{Client, Kind};

/// Events are a courtesy, so a backlog beyond this is dropped rather than held in memory.
const BACKLOG: usize = 1024;
const SENDERS: usize = 4;

pub struct Events {
    component: &'static str,
    outbox: mpsc::Sender<Box<Event>>,
}

impl Events {
    /// Also returns the future that delivers them, which must run beside the controllers.
    pub fn new(client: &Client, component: &'static str) -> (Self, impl Future<Output = ()>) {
        let (outbox, mut inbox) = mpsc::channel::<Box<Event>>(BACKLOG);
        let queued = futures::stream::poll_fn(move |context| inbox.poll_recv(context));
        let delivery = queued.for_each_concurrent(SENDERS, async |event| {
            let namespace = event.involved_object.namespace.as_deref().unwrap_or("default");
            if let Err(error) = client.create::<Event>(namespace, &event).await {
                tracing::debug!(error = error.to_string(), "dropped an Event");
            }
        });
        (Self { component, outbox }, delivery)
    }

    pub fn normal(&self, object: &impl Kind, reason: &str, message: &str) {
        tracing::info!(reason, detail = message);
        self.send(object, "Normal", reason, message);
    }

    pub fn warning(&self, object: &impl Kind, reason: &str, message: &str) {
        tracing::warn!(reason, detail = message);
        self.send(object, "Warning", reason, message);
    }

    fn send(&self, object: &impl Kind, severity: &str, reason: &str, message: &str) {
        let now = Some(Time(Timestamp::now()));
        let involved_object = object.object_ref(&());
        let generate_name = involved_object.name.as_ref().map(|name| format!("{name}-"));
        let _ = self.outbox.try_send(Box::new(Event {
            metadata: ObjectMeta { generate_name, ..ObjectMeta::default() },
            involved_object,
            type_: Some(severity.to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message[..message.floor_char_boundary(1024)].to_owned()),
            source: Some(EventSource { component: Some(self.component.to_owned()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        }));
    }
}
