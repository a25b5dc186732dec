//! One lock for each name that is in use.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

/// A value for each name, which lives for as long as someone holds it.
#[derive(Default)]
pub struct ByName<T>(Mutex<HashMap<String, Weak<T>>>);

impl<T: Default> ByName<T> {
    pub fn get(&self, name: &str) -> Arc<T> {
        let mut all = self.0.lock();
        all.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, value| value.strong_count() > 0);
            let value = Arc::default();
            all.insert(name.into(), Arc::downgrade(&value));
            value
        })
    }
}

#[derive(Default)]
pub struct Locks(ByName<AsyncMutex<()>>);

impl Locks {
    pub async fn lock(&self, name: &str, deadline: Instant) -> Result<OwnedMutexGuard<()>, Status> {
        let locked = timeout_at(deadline, self.0.get(name).lock_owned()).await;
        locked.map_err(|_| Status::aborted(format!("An earlier call for {name} has not ended yet")))
    }
}
