//! What one run of a reconciler depends on.

use std::any::Any;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio_util::task::AbortOnDropHandle;

/// Caches wake a pass when something that it read changes. Its queue holds on to it until the next
/// pass over the same object ends, and with it go its subscriptions and whatever it kept alive.
#[derive(Clone)]
pub struct Pass(Arc<Inner>);

struct Inner {
    wake: Box<dyn Fn() + Send + Sync>,
    kept: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Pass {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Inner {
            wake: Box::new(wake),
            kept: Mutex::default(),
        }))
    }

    /// For a read whose later changes need wake nobody.
    pub fn unwatched() -> Self {
        Self::new(|| {})
    }

    /// For a deadline, or for what cannot be watched.
    pub fn wake_after(&self, delay: Duration) {
        let pass = Arc::downgrade(&self.0);
        let timer = tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            wake(&pass);
        });
        self.keep(Arc::new(AbortOnDropHandle::new(timer)));
    }

    fn keep(&self, value: Arc<dyn Any + Send + Sync>) {
        let mut kept = self.0.kept.lock();
        if !kept.iter().any(|held| Arc::ptr_eq(held, &value)) {
            kept.push(value);
        }
    }
}

/// Tells when something that was read with its pass has changed, so that a result can be kept until then.
pub struct Staleness {
    is_stale: Arc<AtomicBool>,
    pass: Pass,
}

impl Default for Staleness {
    fn default() -> Self {
        let is_stale = Arc::new(AtomicBool::new(false));
        let flag = is_stale.clone();
        Self {
            is_stale,
            pass: Pass::new(move || flag.store(true, Ordering::Relaxed)),
        }
    }
}

impl Staleness {
    pub fn pass(&self) -> &Pass {
        &self.pass
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Ordering::Relaxed)
    }

    #[deprecated(note = "renamed to is_stale")]
    pub fn has_come(&self) -> bool {
        self.is_stale()
    }
}

#[deprecated(note = "renamed to Staleness")]
pub type Expiry = Staleness;

/// Values, such as a remote cluster's watches, that live exactly as long as some pass uses them.
pub struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Send + Sync + 'static> Shared<K, V> {
    pub fn get_or_start(&self, pass: &Pass, key: K, start: impl FnOnce() -> V) -> Arc<V> {
        let mut values = self.0.lock();
        let value = values.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            values.retain(|_, value| value.strong_count() > 0);
            let value = Arc::new(start());
            values.insert(key, Arc::downgrade(&value));
            value
        });
        pass.keep(value.clone());
        value
    }
}

/// A value that is computed once from caches for many passes, and wakes them only if it changes.
#[derive(Default)]
pub struct Derived<T>(Mutex<(Arc<T>, Subscribers)>);

impl<T: PartialEq> Derived<T> {
    pub fn get(&self, pass: &Pass) -> Arc<T> {
        let (value, subscribers) = &mut *self.0.lock();
        subscribers.add((), pass);
        value.clone()
    }

    pub fn set(&self, new: T) {
        let (value, subscribers) = &mut *self.0.lock();
        if **value != new {
            *value = Arc::new(new);
            subscribers.wake_all();
        }
    }
}

/// Passes waiting on topics. A topic is stored as its hash; a collision only wakes a pass in vain.
#[derive(Default)]
pub(crate) struct Subscribers(HashMap<u64, SmallVec<[Weak<Inner>; 2]>>);

impl Subscribers {
    pub fn add(&mut self, topic: impl Hash, pass: &Pass) {
        // Sweeping just before a collection would grow keeps the cost per call constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, passes| passes.iter().any(is_alive));
            self.0.reserve(self.0.len());
        }
        let passes = self.0.entry(hash(topic)).or_default();
        if passes.len() == passes.capacity() {
            passes.retain(|pass| is_alive(pass));
            passes.reserve_exact(passes.len().max(1));
        }
        if !passes.last().is_some_and(|last| is(last, pass)) {
            passes.push(Arc::downgrade(&pass.0));
        }
    }

    /// Wakes and forgets the topic's passes, except the `author` of the change, which knows of it.
    pub fn wake(&mut self, topic: impl Hash, author: Option<&Pass>) {
        if let Some(passes) = self.0.get_mut(&hash(topic)) {
            passes.retain(|pass| {
                let is_author = author.is_some_and(|author| is(pass, author));
                if !is_author {
                    wake(pass);
                }
                is_author
            });
        }
    }

    pub fn wake_all(&mut self) {
        self.0
            .drain()
            .flat_map(|(_, passes)| passes)
            .for_each(|pass| wake(&pass));
    }
}

fn wake(pass: &Weak<Inner>) {
    if let Some(pass) = pass.upgrade() {
        (pass.wake)();
    }
}

fn is_alive(pass: &Weak<Inner>) -> bool {
    pass.strong_count() > 0
}

fn is(weak: &Weak<Inner>, pass: &Pass) -> bool {
    std::ptr::eq(weak.as_ptr(), Arc::as_ptr(&pass.0))
}

pub(crate) fn hash(topic: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    topic.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    pub fn counting_pass() -> (Pass, impl Fn() -> usize) {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        (
            Pass::new(move || _ = counter.fetch_add(1, Ordering::Relaxed)),
            move || count.load(Ordering::Relaxed),
        )
    }

    #[test]
    fn a_pass_is_woken_once_and_never_by_itself() {
        let (pass, wakes) = counting_pass();
        let mut subscribers = Subscribers::default();
        subscribers.add("a", &pass);
        subscribers.wake("b", None);
        subscribers.wake("a", Some(&pass));
        assert_eq!(wakes(), 0);
        subscribers.wake("a", None);
        subscribers.wake("a", None);
        assert_eq!(wakes(), 1);
    }

    #[test]
    fn finished_passes_do_not_pile_up() {
        let mut subscribers = Subscribers::default();
        for topic in 0..10_000 {
            let pass = Pass::new(|| {});
            subscribers.add(topic, &pass);
            subscribers.add("shared", &pass);
        }
        assert!(
            subscribers
                .0
                .values()
                .map(|passes| 1 + passes.len())
                .sum::<usize>()
                < 100
        );
    }

    #[test]
    fn a_shared_value_ends_with_its_last_user() {
        let shared = Shared::default();
        let (first, second) = (Pass::new(|| {}), Pass::new(|| {}));
        let value = Arc::downgrade(&shared.get_or_start(&first, "key", || 1));
        assert_eq!(*shared.get_or_start(&second, "key", || 2), 1);
        drop(first);
        assert!(value.upgrade().is_some());
        drop(second);
        assert!(value.upgrade().is_none());
    }
}
