//! What the controller's calls share.

use std::sync::Arc;

use super::hotplug::Queues;
use super::settings::Settings;
use super::unanswered::Unanswered;
use crate::locks::Locks;

/// What must outlast a change of the settings, since calls from before and after it overlap.
#[derive(Default)]
pub struct State {
    /// By handle. Held from a look at who has a volume until the change that follows has been accepted.
    pub volumes: Locks,
    pub hotplugs: Queues,
    pub unanswered: Unanswered,
}

/// What one call works with.
pub struct Call {
    pub settings: Arc<Settings>,
    pub state: Arc<State>,
    pub deadline: tokio::time::Instant,
}
