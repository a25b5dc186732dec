//! The contents of a cache, and the order in which news from the watch and from our writes counts.

use std::collections::HashMap;
use std::sync::Arc;

use kube::core::DeserializeGuard;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

use super::settings::Watch;
use super::sorted::Sorted;
use crate::client::{Error, Key, Kind};
use crate::controller::pass::{Pass, Subscribers, hash};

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
        let (kind, limit) = (K::kind(&()), self.watch.budget >> 20);
        self.is_partial
            .then(|| Error::other(format!("The cluster's {kind}s exceed the limit of {limit} MiB")))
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
        let total = self.weight_with(self.listed, &key, Some(&object));
        let held = self.objects.get(&key).cloned();
        self.is_listing_partial |= total.is_none();
        self.listed = total.unwrap_or(self.listed);
        // Sharing what has not changed keeps a new list from doubling the memory.
        let is_news = total.is_some() && held.as_deref() != Some(&object);
        self.listing
            .set(&key, if is_news { Some(Arc::new(object)) } else { held });
    }

    /// What `weight` becomes if `new` replaces the held object, unless that is too much.
    fn weight_with(&self, weight: usize, key: &Key, new: Option<&K>) -> Option<usize> {
        let Watch { weigh, budget, .. } = self.watch;
        let held = self.objects.get(key).map(Arc::as_ref);
        let total = weight.saturating_sub(held.map_or(0, weigh)) + new.map_or(0, weigh);
        // What is held may grow a little further, or its deletion could go unseen.
        let slack = held.map_or(0, |_| budget / 4);
        (new.is_none() || total.saturating_sub(slack) <= budget).then_some(total)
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
        self.held = listed.all().iter().map(|object| (self.watch.weigh)(object)).sum();
        self.set_partial(self.is_listing_partial);
        self.set_health(Health::Synced);
        self.subscribers.wake(Topic::List, None);
    }

    pub fn group(&self, group: &Key) -> Vec<Arc<K>> {
        let candidates = self.groups.get(&hash(group)).into_iter().flat_map(Sorted::all);
        candidates
            .filter(|object| (self.watch.group)(object).as_ref() == Some(group))
            .cloned()
            .collect()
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

    fn decoded(&self, guarded: DeserializeGuard<K>) -> Option<K> {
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

    fn trimmed(&self, mut object: K) -> Option<K> {
        object.meta_mut().managed_fields = None;
        if let Some(annotations) = &mut object.meta_mut().annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
        (self.watch.trim)(&mut object);
        // A clone has none of the spare room that decoding leaves in every list.
        (self.watch.keep)(&object).then(|| object.clone())
    }

    fn put(&mut self, key: Key, new: Option<K>, author: Option<&Pass>) {
        let Some(total) = self.weight_with(self.held, &key, new.as_ref()) else {
            return self.set_partial(true);
        };
        self.held = total;
        self.replace(key, new.map(Arc::new), author);
    }

    fn replace(&mut self, key: Key, new: Option<Arc<K>>, author: Option<&Pass>) {
        let old = self.objects.get(&key).cloned();
        let groups = [&old, &new].map(|object| object.as_deref().and_then(self.watch.group));
        for (group, member) in groups.iter().zip([None, new.clone()]) {
            let Some(group) = group.as_ref().map(hash) else {
                continue;
            };
            let members = self.groups.entry(group).or_default();
            members.set(&key, member);
            if members.all().is_empty() {
                self.groups.remove(&group);
            }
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
        groups
            .iter()
            .flatten()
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
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;
    use crate::controller::pass::tests::counting_pass;

    fn object(version: u64, data: impl serde::Serialize) -> DeserializeGuard<ConfigMap> {
        let metadata = json!({ "name": "a", "resourceVersion": version.to_string() });
        serde_json::from_value(json!({ "metadata": metadata, "data": { "k": data } })).unwrap()
    }

    fn synced() -> Store<ConfigMap> {
        let mut store = Store::new(Watch::all().group_by(|_| Some(Key::new("", "group"))));
        store.handle(Ok(Event::InitDone));
        store
    }

    fn held(store: &Store<ConfigMap>) -> Option<&str> {
        Some(&store.objects.all().first()?.data.as_ref()?["k"])
    }

    #[test]
    fn a_late_event_does_not_undo_our_write() {
        let mut store = synced();
        store.record(object(5, "written").0.unwrap(), 1, &Pass::new(|| {}));
        store.handle(Ok(Event::Apply(object(4, "older"))));
        assert_eq!(held(&store), Some("written"));
        store.handle(Ok(Event::Apply(object(6, "newer"))));
        assert_eq!(held(&store), Some("newer"));
    }

    #[test]
    fn a_late_answer_does_not_revive_a_deleted_object() {
        let mut store = synced();
        store.handle(Ok(Event::Delete(object(6, "x"))));
        store.record(object(5, "x").0.unwrap(), 1, &Pass::new(|| {}));
        store.handle(Ok(Event::InitDone));
        store.record(object(7, "x").0.unwrap(), 1, &Pass::new(|| {}));
        assert_eq!(held(&store), None);
    }

    #[test]
    fn only_real_changes_wake() {
        let (mut store, (pass, wakes)) = (synced(), counting_pass());
        store.handle(Ok(Event::Apply(object(1, "x"))));
        store.subscribers.add(Topic::Group(&Key::new("", "group")), &pass);
        store.handle(Ok(Event::Apply(object(2, "x"))));
        assert_eq!(wakes(), 0);
        store.handle(Ok(Event::Apply(object(3, "y"))));
        assert_eq!(wakes(), 1);
    }

    #[test]
    fn a_group_has_the_latest_of_its_members_in_order() {
        let by_data = |map: &ConfigMap| Some(Key::new("", &map.data.as_ref()?["k"]));
        let mut store = Store::new(Watch::all().group_by(by_data));
        for (version, name, group) in [
            (1, "b", "x"),
            (2, "a", "x"),
            (3, "c", "x"),
            (4, "b", "x"),
            (5, "c", "y"),
        ] {
            let mut member = object(version, group);
            member.meta_mut().name = Some(name.into());
            store.handle(Ok(Event::Apply(member)));
        }
        let versions = |group| {
            store
                .group(&Key::new("", group))
                .iter()
                .map(|object| version(object.as_ref()))
                .collect::<Vec<_>>()
        };
        assert_eq!((versions("x"), versions("y")), (vec![2, 4], vec![5]));
    }

    #[test]
    fn a_failure_keeps_objects_and_a_new_list_drops_the_missing() {
        let mut store = synced();
        store.handle(Ok(Event::Apply(object(1, "x"))));
        store.handle(Err(Error::other("down")));
        assert_eq!(
            (held(&store), &store.health),
            (Some("x"), &Health::Failing(Error::other("down")))
        );
        store.handle(Ok(Event::Init));
        store.handle(Ok(Event::InitDone));
        assert_eq!(
            (held(&store), &store.health, store.groups.len()),
            (None, &Health::Synced, 0)
        );
    }

    #[test]
    fn a_new_list_wakes_whoever_may_have_seen_more_than_the_cache() {
        let (mut store, key) = (synced(), Key::new("", "a"));
        let ((live, live_wakes), (cached, cached_wakes)) = (counting_pass(), counting_pass());
        store.follow_live(&key, &live);
        store.subscribers.add(Topic::Object(&key), &cached);
        store.handle(Ok(Event::Init));
        store.handle(Ok(Event::InitDone));
        assert_eq!((live_wakes(), cached_wakes()), (1, 0));
    }

    #[test]
    fn what_exceeds_the_budget_is_not_taken_in() {
        let mut store = Store::new(Watch::all().within_budget(Some(20_000)));
        for (version, length, expected) in [(1, 1, 1), (2, 30_000, 1), (3, 21_000, 21_000), (4, 501, 501)] {
            store.handle(Ok(Event::Apply(object(version, "x".repeat(length)))));
            assert_eq!(held(&store).map(str::len), Some(expected));
        }
        assert!(store.excess().is_some());
        for (version, length, expected, is_whole) in
            [(5, 30_000, 501, false), (6, 1, 1, true), (6, 1, 1, true)]
        {
            store.handle(Ok(Event::Init));
            store.handle(Ok(Event::InitApply(object(version, "x".repeat(length)))));
            store.handle(Ok(Event::InitDone));
            assert_eq!(
                (held(&store).map(str::len), store.excess().is_none()),
                (Some(expected), is_whole)
            );
        }
        store.handle(Ok(Event::Init));
        store.handle(Ok(Event::InitDone));
        assert_eq!(store.held, 0);
    }

    #[test]
    fn a_new_list_does_not_crowd_out_what_is_held() {
        let mut store = Store::new(Watch::all().within_budget(Some(20_000)));
        let (old, mut new) = (|| object(1, "x".repeat(12_000)), object(2, "y".repeat(12_000)));
        new.meta_mut().name = Some("0".into());
        for event in [
            Event::Apply(old()),
            Event::Init,
            Event::InitApply(new),
            Event::InitApply(old()),
            Event::InitDone,
        ] {
            store.handle(Ok(event));
        }
        assert_eq!(
            (
                store.objects.all().len(),
                &held(&store).unwrap()[..1],
                store.is_partial
            ),
            (1, "x", true)
        );
    }

    #[test]
    fn an_undecodable_object_is_skipped() {
        let mut store = synced();
        store.handle(Ok(Event::Apply(object(1, [1]))));
        assert_eq!((held(&store), &store.health), (None, &Health::Synced));
    }
}
