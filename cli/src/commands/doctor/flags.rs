//! The flags in a Deployment, read as the programs read them.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Container;

/// The last value given, as `--flag=value` or `--flag value`. A bare switch has an empty one.
pub fn flag<'a>(deployment: &'a Deployment, name: &str) -> Option<&'a str> {
    let containers = &deployment.spec.as_ref()?.template.spec.as_ref()?.containers;
    containers
        .iter()
        .find_map(|container| last_value(container, name))
}

pub fn is_on(deployment: &Deployment, name: &str) -> bool {
    flag(deployment, name).is_some_and(|value| {
        ["", "1", "t", "true", "y", "yes", "on"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(value))
    })
}

fn last_value<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    let words: Vec<_> = container
        .command
        .iter()
        .chain(&container.args)
        .flatten()
        .map(String::as_str)
        .collect();
    let is_named = |word: &&str| {
        word.split('=')
            .next()
            .is_some_and(|key| key.replace('_', "-") == name)
    };
    let mut rest = words.iter().copied().skip(words.iter().rposition(is_named)?);
    let attached = rest.next()?.split_once('=').map(|(_, value)| value);
    Some(
        attached
            .or(rest.next().filter(|word| !word.starts_with('-')))
            .unwrap_or_default(),
    )
}
