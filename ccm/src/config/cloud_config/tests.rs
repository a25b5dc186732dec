use super::*;

const SAMPLE: &str = "namespace: vms\ninfraLabels:\n  tier: 1\nloadBalancer:\n  creationPollInterval: 5\n\
                          instancesV2:\n  zoneAndRegionEnabled: false\n";

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let quoted = SAMPLE.replace("false", "\"false\"");
    for text in [
        SAMPLE.into(),
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}---\n{SAMPLE}# end"),
        format!("{SAMPLE}---\n# Source: a\n\n--- # b\r\n"),
        quoted,
    ] {
        let (config, unused) = CloudConfig::parse(&yaml::decode(text.as_bytes()).unwrap()).unwrap();
        assert_eq!(
            (config.namespace.as_str(), config.infra_labels["tier"].as_str()),
            ("vms", "1")
        );
        assert_eq!(
            config.instances_v2,
            Instances {
                zone_and_region_enabled: false,
                ..Instances::default()
            }
        );
        assert_eq!(unused, ["loadBalancer.creationPollInterval"]);
    }
}

#[test]
fn an_unknown_key_suggests_a_real_one() {
    for (unknown, expected) in [
        ("loadbalancer", Some("loadBalancer")),
        ("instancesV2.enabeld", Some("instancesV2.enabled")),
        ("selectorless", Some("loadBalancer.selectorless")),
        ("loadBalancer.creationPollInterval", None),
    ] {
        assert_eq!(keys::nearest(unknown), expected);
    }
    for (key, _) in keys::KEYS {
        let text = format!("{}: []", key.replace('.', ":\n  "));
        assert!(
            CloudConfig::parse(&text).map_or(true, |(_, unused)| unused.is_empty()),
            "{key} is no key"
        );
    }
}

#[test]
fn nothing_means_the_defaults() {
    let has_a_default = |key: &&str| !key.contains(".allo");
    let keys = keys::KEYS.iter().map(|(key, _)| *key).filter(has_a_default);
    let empty_keys: Vec<_> = keys
        .map(|key| format!("{}:\n", key.replace('.', ":\n  ")))
        .collect();
    let others = ["", "# nothing\n", "{}", "---\n", "loadBalancer: {network: ''}"];
    for text in empty_keys.iter().map(String::as_str).chain(others) {
        assert_eq!(
            CloudConfig::parse(text).unwrap().0,
            CloudConfig::default(),
            "{text:?}"
        );
    }
}

#[test]
fn a_policy_never_fails_open() {
    let commented_out = "loadBalancer:\n  allowedAnnotations:\n  # - a\n";
    let (config, _) = CloudConfig::parse(commented_out).unwrap();
    assert_eq!(config.load_balancer.allowed_annotations, Some(Vec::new()));
    for (text, cause) in [
        (
            "loadBalancer: {allowedAnotations: [a]}",
            "mean loadBalancer.allowedAnnotations",
        ),
        (
            "loadBalancer: {allowed_annotations: [a]}",
            "mean loadBalancer.allowedAnnotations",
        ),
        (
            "loadBalancer: {annotationAllowList: [a]}",
            "annotationAllowList is no key",
        ),
        ("loadBalancer:\nmaxPorts: 1", "mean loadBalancer.maxPorts"),
        (
            "loadBalancer: {maxLoadBalancers: 1}",
            "maxLoadBalancers is no key",
        ),
        ("loadbalancer: {maxPorts: 1}", "loadbalancer.maxPorts is no key"),
        (
            "instancesV2: {allowLoadBalancerIP: false}",
            "mean loadBalancer.allowLoadBalancerIP",
        ),
        ("loadBalancer: {allowLoadBalancerIP: }", "must be true or false"),
        ("loadBalancer: {allocateNodePorts: }", "must be true or false"),
        ("loadBalancer: {allowedAnnotations: a}", "must be a list"),
        (
            "loadBalancer: {deniedAnnotations: [a b]}",
            "matches no annotation",
        ),
        (
            "loadBalancer:\n  deniedAnnotations:\n  - a, b",
            "matches no annotation",
        ),
        (
            "loadBalancer: {deniedAnnotations: [metallb.io/]}",
            "matches no annotation",
        ),
    ] {
        let error = CloudConfig::parse(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
    for harmless in [
        "loadBalancer: {deniedAnnotations: ['*', 'a.io/*', 'A.*']}",
        "other: {enabled: true}",
    ] {
        CloudConfig::parse(harmless).unwrap();
    }
}

#[test]
fn a_fault_is_named_on_one_line() {
    for (text, cause) in [
        (
            "namespace: a\nloadBalancer:\n  enabled: maybe\n",
            "line 3: loadBalancer.enabled must be true or false",
        ),
        (
            "loadBalancer:\n  ipMode: proxy\n",
            "loadBalancer.ipMode must be VIP or Proxy",
        ),
        ("loadBalancer: true", "loadBalancer must be a section"),
        ("infraLabels: [hush]", "infraLabels must be a map"),
        ("kubeconfig: {token: hush}", "kubeconfig must be a text"),
        ("hush", "the file must be a set of keys"),
        ("namespace: a\n---\nnamespace: b\n", "document"),
        (
            "instancesV2: {addressRules: [{type: InternalIP, cidr: a}]}",
            "not a range",
        ),
        ("kubeconfig: |\n  token: hush\nloadBalancer: [\n", "line 3"),
        ("namespace: a\nnamespace: b\n", "namespace"),
        (
            "loadBalancer: {backendCIDRs: [10.0.0.1]}",
            "backendCIDRs must be a list of ranges",
        ),
        ("namespace: A/B", "namespace"),
        ("infraLabels: {a: b c}", "infraLabels"),
        ("infraAnnotations: {a b: c}", "infraAnnotations"),
        ("loadBalancer: {deniedAnnotations: ['*.a/b']}", "only come last"),
        ("loadBalancer: {classes: {a: b c}}", "classes"),
    ] {
        let error = CloudConfig::parse(text).unwrap_err().to_string();
        assert!(
            error.contains(cause) && !error.contains('\n') && !error.contains("hush"),
            "{text}: {error}"
        );
    }
}

#[test]
fn fuzz_cloud_configs() {
    let samples = [
        "kubeconfig: /a\nnamespace: vms\ninfraLabels:\n  a.io/b: c\nfailureDomains:\n- name: a\n  kubeconfig: /b\n  namespace: c\n",
        "loadBalancer: {backendCIDRs: [192.0.2.0/24], maxMirrors: 5, classes: {a: b}, deniedAnnotations: ['a/*']}\ninstancesV2:\n",
    ];
    capkv_fuzz::run(&samples, |input| {
        let Ok((config, unused)) = CloudConfig::parse(&String::from_utf8_lossy(input)) else {
            return false;
        };
        unused.iter().for_each(|key| _ = keys::nearest(key));
        let namespaces = config
            .failure_domains
            .iter()
            .map(|domain| &domain.namespace)
            .chain([&config.namespace]);
        assert!(
            namespaces
                .flat_map(|namespace| namespace.bytes())
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        );
        true
    });
}
