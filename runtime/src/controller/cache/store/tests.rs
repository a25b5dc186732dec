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
            .members(&Key::new("", group))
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
    for (version, length, expected, is_whole) in [(5, 30_000, 501, false), (6, 1, 1, true), (6, 1, 1, true)] {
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
fn a_list_that_repeats_an_object_gains_no_room_by_it() {
    let mut store = Store::new(Watch::all().within_budget(Some(20_000)));
    store.handle(Ok(Event::Apply(object(1, "x".repeat(12_000)))));
    store.handle(Ok(Event::Init));
    for index in 0..10 {
        let mut other = object(3, "y".repeat(12_000));
        other.meta_mut().name = Some(index.to_string());
        store.handle(Ok(Event::InitApply(object(2, "x"))));
        store.handle(Ok(Event::InitApply(other)));
    }
    assert_eq!(store.listing.all().len(), 2);
}

#[test]
fn an_undecodable_object_is_skipped() {
    let mut store = synced();
    store.handle(Ok(Event::Apply(object(1, [1]))));
    assert_eq!((held(&store), &store.health), (None, &Health::Synced));
}
