//! The operator's rules for one tenant's mirrors. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::{Meta, string_map};
use capkv_api::mirror;
use capkv_api::names::{self, label, role};
use capkv_runtime::digest;
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use crate::config::cloud_config::{CloudConfig, TrafficPolicy};

/// Who decides where a mirror's traffic goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    OurSlices,
    Selector,
    ThirdParty,
}

#[derive(Debug)]
pub struct Policy<'a> {
    pub cluster: &'a str,
    /// `None` if the role may not read it. Mirrors then get no stamp.
    pub tenant_uid: Option<String>,
    pub config: &'a CloudConfig,
    pub routing: Routing,
    /// Some backends may be in other infra clusters than the mirrors.
    pub spans_clusters: bool,
}

impl Policy<'_> {
    /// For a Service with a name that derives from a tenant Service's UID. The Go CCM left no stamp.
    pub fn owns(&self, mirror: &Service) -> bool {
        // There, `infraLabels` overrode the cluster's name.
        let overridden = self
            .config
            .infra_labels
            .get(label::CLUSTER_NAME)
            .map(String::as_str);
        mirror
            .label(label::CLUSTER_NAME)
            .is_some_and(|name| name == self.cluster || Some(name) == overridden)
            && self.could_own(mirror)
    }

    /// As [`Self::owns`], whatever cluster's name the mirror has.
    pub fn could_own(&self, mirror: &Service) -> bool {
        let stamps = mirror.label(label::TENANT_UID).zip(self.tenant_uid.as_deref());
        mirror.label(label::TENANT_SERVICE_NAME).is_some() && stamps.is_none_or(|(stamp, ours)| stamp == ours)
    }

    /// The names that a Service's mirror may have, first the one for a new mirror.
    pub fn names(&self, service: &Service) -> [String; 2] {
        let readable = format!("{}-{}-{}", self.cluster, service.ns(), service.name())
            .to_lowercase()
            .replace(['.', '_'], "-");
        let prefix = if readable.starts_with(char::is_alphabetic) {
            ""
        } else {
            "lb-"
        };
        let readable = format!(
            "{:.52}-{}",
            format!("{prefix}{readable}"),
            digest::hex(&[service.unique_id().as_bytes()], 10)
        );
        let opaque = names::mirror(service.unique_id());
        if self.config.load_balancer.readable_names {
            [readable, opaque]
        } else {
            [opaque, readable]
        }
    }

    /// The class of a Service's mirror, empty for none. `None` if the Service is another implementation's.
    pub fn infra_class(&self, service: &Service) -> Option<&str> {
        let class = class_of(service);
        let mapped = self.config.load_balancer.classes.get(class.unwrap_or_default());
        mapped.map(String::as_str).or(class.is_none().then_some(""))
    }

    /// Under `Local` a host sends only to its own VMs, and so never to another cluster's.
    pub fn forced_traffic_policy(&self) -> Option<TrafficPolicy> {
        let operators = self.config.load_balancer.external_traffic_policy;
        self.spans_clusters
            .then_some(TrafficPolicy::Cluster)
            .or(operators)
    }

    pub fn lets_through(&self, annotation: &str) -> bool {
        let matches = |pattern: &String| mirror::matches(pattern, annotation);
        let config = &self.config.load_balancer;
        !mirror::is_always_denied(annotation)
            && !config.denied_annotations.iter().any(matches)
            && config
                .allowed_annotations
                .as_ref()
                .is_none_or(|allowed| allowed.iter().any(matches))
    }

    pub fn labels(&self, service: &Service) -> BTreeMap<String, String> {
        let mut labels = self.config.infra_labels.clone();
        labels.extend(string_map([
            (label::CLUSTER_NAME, self.cluster),
            (label::TENANT_SERVICE_NAME, service.name()),
            (label::TENANT_SERVICE_NAMESPACE, service.ns()),
        ]));
        labels.extend(self.tenant_uid.clone().map(|uid| (label::TENANT_UID.into(), uid)));
        labels
    }

    pub fn selector(&self) -> Value {
        json!({ label::ROLE: role::WORKER, label::CLUSTER_NAME: self.cluster })
    }
}

pub fn class_of(service: &Service) -> Option<&str> {
    service.spec.as_ref()?.load_balancer_class.as_deref()
}

#[cfg(test)]
pub mod tests {
    use capkv_api::names::is_dns_label;

    use super::*;

    pub fn policy(config: Value) -> Policy<'static> {
        let config = Box::leak(Box::new(serde_json::from_value(config).unwrap()));
        Policy {
            cluster: "c",
            tenant_uid: Some("t".into()),
            config,
            routing: Routing::OurSlices,
            spans_clusters: false,
        }
    }

    #[test]
    fn a_denial_wins_over_an_allowance() {
        let lists = json!({ "allowedAnnotations": ["a.io/*", "b", "k*"], "deniedAnnotations": ["a.io/ip*"] });
        let (open, strict) = (policy(json!({})), policy(json!({ "loadBalancer": lists })));
        for (key, by_default, by_lists) in [
            ("a.io/pool", true, true),
            ("a.io/ips", true, false),
            ("b", true, true),
            ("bc", true, false),
            ("kluctl.io/x", false, false),
            ("kubectl.kubernetes.io/last-applied-configuration", false, false),
            ("service.beta.openshift.io/serving-cert-secret-name", false, false),
        ] {
            assert_eq!(
                (open.lets_through(key), strict.lets_through(key)),
                (by_default, by_lists),
                "{key}"
            );
        }
    }

    #[test]
    fn readable_names_are_valid_and_distinct() {
        let name = |cluster, service: &str, uid| {
            let policy = Policy {
                cluster,
                ..policy(json!({ "loadBalancer": { "readableNames": true } }))
            };
            let service = json!({ "metadata": { "namespace": "ns", "name": service, "uid": uid } });
            policy.names(&serde_json::from_value(service).unwrap())[0].clone()
        };
        assert!(name("c", "web", "1").starts_with("c-ns-web-"));
        let long = "a".repeat(63);
        let names = [
            name("1.A_b", "web", "1"),
            name("c", &long, "1"),
            name("c", &long, "2"),
        ];
        assert!(
            names
                .iter()
                .all(|name| is_dns_label(name) && name.starts_with(char::is_alphabetic))
                && names[1] != names[2]
        );
    }
}
