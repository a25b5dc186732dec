//! The contents of a cache, and the order in which news from the watch and from our writes counts.

use std::collections::HashMap;
use std::sync::Arc;

use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

use super::room::{Budget, LargeObjects};
use super::settings::Watch;
use super::sorted::Sorted;
use crate::client::{Error, Key, Kind};
use crate::controller::pass::{Pass, Subscribers, hash};
use crate::memory::CACHES;
use crate::weight::weigh;

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Loading,
    Synced,
    /// The cache holds what it last saw, which may be out of date.
    Failing(Error),
}

#[derive(Hash)]
pub(super) enum Topic<'a> {
    Any,
    Health,
    /// The end of the next list.
    List,
    Object(&'a Key),
    Group(&'a Key),
}

pub(super) struct Store<K> {
    pub objects: Sorted<K>,
    /// By the hash of their key.
    groups: HashMap<u64, Sorted<K>>,
    pub subscribers: Subscribers,
    pub health: Health,
    /// How many lists have completed.
    pub lists: u64,
    listing: Sorted<K>,
    /// The weight of `objects`, and that of `listing` with what it has yet to repeat of them.
    held: usize,
    listed: usize,
    /// Whether the budget has kept anything out of `objects`, and out of `listing`.
    is_partial: bool,
    is_listing_partial: bool,
    /// Without one, `large_objects` limits what is held.
    budget: Option<Budget>,
    large_objects: LargeObjects,
    newest_watched: u64,
    watch: Watch<K>,
}

impl<K: Kind + PartialEq> Store<K> {
    pub fn new(watch: Watch<K>) -> Self {
        Self {
            objects: Sorted::default(),
            groups: HashMap::new(),
            subscribers: Subscribers::default(),
            health: Health::Loading,
            lists: 0,
            listing: Sorted::default(),
            held: 0,
            listed: 0,
            is_partial: false,
            is_listing_partial: false,
            budget: watch.budget.map(|bytes| Budget::new(bytes, &CACHES)),
            large_objects: LargeObjects::new(&CACHES),
            newest_watched: 0,
            watch,
        }
    }

    pub fn handle(&mut self, event: Result<Event<DeserializeGuard<K>>, Error>) {
        match event {
            Ok(Event::Init) => {
                (self.listing, self.listed, self.is_listing_partial) = (Sorted::default(), self.held, false)
            }
            Ok(Event::InitApply(listed)) => {
                if let Some(object) = self.decoded(listed) {
                    self.list(object);
                }
            }
            Ok(Event::InitDone) => self.finish_list(),
            Ok(Event::Apply(changed)) => {
                let (key, version) = (Key::of(&changed), version(&changed));
                let object = self.decoded(changed);
                self.watched(key, version, object);
            }
            Ok(Event::Delete(deleted)) => {
                self.watched(Key::of(&deleted), version(&deleted), None);
            }
            Err(error) => self.set_health(Health::Failing(error)),
        }
    }

    /// Takes in the answer to a write that began after `lists` lists, unless the watch has moved on:
    /// the object may have been deleted since, and no event would ever remove it again.
    pub fn record(&mut self, written: K, lists: u64, author: &Pass) {
        let (key, version) = (Key::of(&written), version(&written));
        if lists == self.lists && version > self.newest_watched && !self.holds_newer(&key, version) {
            let object = self.trimmed(written);
            self.put(key, object, Some(author));
        }
    }

    fn watched(&mut self, key: Key, version: u64, object: Option<K>) {
        self.newest_watched = self.newest_watched.max(version);
        if !self.holds_newer(&key, version) {
            self.put(key, object, None);
        }
    }

    pub fn excess(&self) -> Option<Error> {
        let (kind, limit) = (K::kind(&()), self.watch.budget? >> 20);
        self.is_partial.then(|| {
            Error::other(format!(
                "The cluster's {kind}s exceed the limit of {limit} MiB, or the memory that capkv has left"
            ))
        })
    }

    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    fn set_partial(&mut self, is_partial: bool) {
        if std::mem::replace(&mut self.is_partial, is_partial) != is_partial {
            self.subscribers.wake(Topic::Health, None);
            if let Some(error) = self.excess() {
                tracing::warn!(error = error.to_string(), "ignoring the excess");
            }
        }
    }

    /// What is held keeps its place, whatever comes before it in the list.
    fn list(&mut self, object: K) {
        let key = Key::of(&object);
        // A server may name one object twice, and the held one's room must be given back only once.
        let held = self.listing.get(&key).or(self.objects.get(&key)).cloned();
        let total = self.weight_with(self.listed, held.as_deref(), Some(&object));
        self.is_listing_partial |= total.is_none();
        self.listed = total.unwrap_or(self.listed);
        self.note_weight(self.listed.max(self.held));
        // Sharing what has not changed keeps a new list from doubling the memory.
        let is_news = total.is_some() && held.as_deref() != Some(&object);
        self.listing
            .set(&key, if is_news { Some(Arc::new(object)) } else { held });
    }

    /// What `weight` becomes if `new` replaces the held object, unless that is too much.
    fn weight_with(&self, weight: usize, held: Option<&K>, new: Option<&K>) -> Option<usize> {
        let Some(budget) = &self.budget else {
            return Some(0);
        };
        let total = weight.saturating_sub(held.map_or(0, weigh)) + new.map_or(0, weigh);
        (new.is_none() || budget.allows(total, held.is_some())).then_some(total)
    }

    fn note_weight(&mut self, total: usize) {
        if let Some(budget) = &mut self.budget {
            budget.note(total);
        }
    }

    fn holds_newer(&self, key: &Key, than: u64) -> bool {
        self.objects
            .get(key)
            .is_some_and(|held| version(held.as_ref()) > than)
    }

    fn finish_list(&mut self) {
        let listed = std::mem::take(&mut self.listing);
        self.lists += 1;
        self.newest_watched = listed
            .all()
            .iter()
            .map(|object| version(object.as_ref()))
            .max()
            .unwrap_or_default();
        let keys = self
            .objects
            .all()
            .iter()
            .rev()
            .map(|object| Key::of(object.as_ref()));
        let gone: Vec<Key> = keys.filter(|key| listed.get(key).is_none()).collect();
        gone.into_iter().for_each(|key| self.replace(key, None, None));
        listed
            .all()
            .iter()
            .for_each(|object| self.replace(Key::of(object.as_ref()), Some(object.clone()), None));
        self.large_objects.retain(|key| listed.get(key).is_some());
        if self.budget.is_some() {
            self.held = listed.all().iter().map(|object| weigh(object.as_ref())).sum();
            self.note_weight(self.held);
        }
        self.set_partial(self.is_listing_partial);
        self.set_health(Health::Synced);
        self.subscribers.wake(Topic::List, None);
    }

    pub fn members(&self, group: &Key) -> impl Iterator<Item = &Arc<K>> {
        let candidates = self.groups.get(&hash(group)).into_iter().flat_map(Sorted::all);
        candidates.filter(move |object| self.groups_of(object).any(|own| own == *group))
    }

    pub fn group_size(&self, group: &Key) -> usize {
        self.groups
            .get(&hash(group))
            .map_or(0, |members| members.all().len())
    }

    fn groups_of(&self, object: &K) -> impl Iterator<Item = Key> {
        self.watch.indexes.iter().filter_map(|index| index(object))
    }

    /// What a live read finds may come and go while the watch is down, and so never be a change here.
    pub fn follow_live(&mut self, key: &Key, pass: &Pass) {
        self.subscribers.add(Topic::Object(key), pass);
        self.subscribers.add(Topic::List, pass);
    }

    fn set_health(&mut self, health: Health) {
        if self.health != health {
            self.health = health;
            self.subscribers.wake(Topic::Health, None);
        }
    }

    fn decoded(&mut self, guarded: DeserializeGuard<K>) -> Option<K> {
        match guarded.0 {
            Ok(object) => self.trimmed(object),
            Err(invalid) => {
                let (namespace, name) = (invalid.metadata.namespace, invalid.metadata.name);
                tracing::warn!(
                    kind = &*K::kind(&()),
                    namespace,
                    name,
                    "skipping an object that cannot be decoded"
                );
                None
            }
        }
    }

    fn trimmed(&mut self, mut object: K) -> Option<K> {
        object.meta_mut().managed_fields = None;
        if let Some(annotations) = &mut object.meta_mut().annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        (self.watch.trim)(&mut object);
        // A clone has none of the spare room that decoding leaves in every list.
        ((self.watch.keep)(&object) && self.has_room_for(&object)).then(|| object.clone())
    }

    fn has_room_for(&mut self, object: &K) -> bool {
        let key = Key::of(object);
        let has_room = self.budget.is_some() || self.large_objects.admit(&key, weigh(object));
        if !has_room {
            tracing::warn!(
                kind = &*K::kind(&()),
                object = key.to_string(),
                "skipping a large object, for which no memory is left"
            );
        }
        has_room
    }

    fn put(&mut self, key: Key, new: Option<K>, author: Option<&Pass>) {
        let Some(total) = self.weight_with(self.held, self.objects.get(&key).map(Arc::as_ref), new.as_ref())
        else {
            return self.set_partial(true);
        };
        self.held = total;
        self.note_weight(total);
        self.replace(key, new.map(Arc::new), author);
    }

    fn replace(&mut self, key: Key, new: Option<Arc<K>>, author: Option<&Pass>) {
        let old = self.objects.get(&key).cloned();
        let [mut left, joined] = [&old, &new].map(|object| {
            let groups = object.iter().flat_map(|object| self.groups_of(object));
            groups.collect::<Vec<Key>>()
        });
        left.retain(|group| !joined.contains(group));
        for (groups, member) in [(&left, None), (&joined, new.clone())] {
            for group in groups.iter().map(hash) {
                let members = self.groups.entry(group).or_default();
                members.set(&key, member.clone());
                if members.all().is_empty() {
                    self.groups.remove(&group);
                }
            }
        }
        if new.is_none() {
            self.large_objects.forget(&key);
        }
        let changed = match (&old, &new) {
            (Some(old), Some(new)) => !Arc::ptr_eq(old, new) && differs(old.as_ref(), new),
            (None, None) => false,
            _ => true,
        };
        self.objects.set(&key, new);
        if !changed {
            return;
        }
        left.iter()
            .chain(&joined)
            .for_each(|group| self.subscribers.wake(Topic::Group(group), author));
        self.subscribers.wake(Topic::Object(&key), author);
        self.subscribers.wake(Topic::Any, author);
        if let (Some(trigger), None) = (&self.watch.trigger, author) {
            trigger.add(key);
        }
    }
}

/// Compares everything but the resource version.
fn differs<K: Kind + PartialEq>(old: &K, new: &K) -> bool {
    let mut new = new.clone();
    new.meta_mut().resource_version = old.resource_version();
    *old != new
}

/// Versions of one kind rise with time. Were they not numbers, all would tie at zero, and the cache
/// would simply follow the watch.
fn version(object: &impl Resource) -> u64 {
    object
        .meta()
        .resource_version
        .as_deref()
        .and_then(|text| text.parse().ok())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests;
