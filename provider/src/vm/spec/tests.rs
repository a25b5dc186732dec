use super::*;

fn built(name: &str, spec: Value) -> Result<Value, String> {
    let template = json!({ "metadata": { "labels": { "team": "a", "name": "mine" } }, "spec": spec });
    let machine = json!({
        "metadata": { "name": name, "namespace": "ns" },
        "spec": { "virtualMachineTemplate": template },
    });
    let owner = serde_json::from_value(json!({ "spec": { "clusterName": "c" } })).unwrap();
    build(
        &serde_json::from_value(machine).unwrap(),
        &owner,
        None,
        "boot-userdata",
        false,
    )
    .map(|built| json!(built.object))
}

#[test]
fn ownership_labels_win_and_unknown_fields_survive() {
    let vm = built(
        "m",
        json!({ "future": [1], "template": { "metadata": null, "spec": {} } }),
    )
    .unwrap();
    let (labels, instance_labels) = (
        &vm["metadata"]["labels"],
        &vm["spec"]["template"]["metadata"]["labels"],
    );
    assert_eq!((&labels["team"], &labels["name"]), (&json!("a"), &json!("m")));
    assert_eq!(instance_labels[label::ROLE], "worker");
    assert_eq!(vm["spec"]["future"], json!([1]));
}

#[test]
fn only_templated_disks_are_renamed() {
    let volumes = json!([
        { "name": "a", "dataVolume": { "name": "root" } },
        { "name": "b", "persistentVolumeClaim": { "claimName": "m-root" } },
        { "name": "c", "persistentVolumeClaim": { "claimName": "shared" } },
    ]);
    let templates = json!([{ "metadata": { "name": "root" } }, { "metadata": { "name": "m-root" } }]);
    let vm = built(
        "m",
        json!({ "dataVolumeTemplates": templates, "template": { "spec": { "volumes": volumes } } }),
    );
    let spec = &vm.unwrap()["spec"];
    let volumes = &spec["template"]["spec"]["volumes"];
    assert_eq!(spec["dataVolumeTemplates"][0]["metadata"]["name"], "m-root");
    assert_eq!(
        volumes[0],
        json!({ "name": "a", "dataVolume": { "name": "m-root" } })
    );
    assert_eq!(volumes[1]["persistentVolumeClaim"]["claimName"], "m-m-root");
    assert_eq!(volumes[2]["persistentVolumeClaim"]["claimName"], "shared");
}

#[test]
fn an_existing_cloud_init_volume_is_filled_in() {
    let volume = json!({ "name": "seed", "cloudInitNoCloud": { "userData": "x", "networkData": "n" } });
    let vm = built("m", json!({ "template": { "spec": { "volumes": [volume] } } })).unwrap();
    let source = json!({ "networkData": "n", "secretRef": { "name": "boot-userdata" } });
    assert_eq!(
        vm["spec"]["template"]["spec"]["volumes"],
        json!([{ "name": "seed", "cloudInitNoCloud": source }])
    );
}

#[test]
fn the_root_volume_boots() {
    let root = json!({ "name": "root", "containerDisk": { "image": "x" } });
    let data = json!({ "name": "data", "persistentVolumeClaim": { "claimName": "x" } });
    let seed = json!({ "name": "seed", "cloudInitNoCloud": {} });
    let scratch = json!({ "name": "scratch", "emptyDisk": {} });
    let ours = json!({ "name": CLOUD_INIT_VOLUME, "disk": { "bus": "virtio" } });
    let disk = |name: &str| json!({ "name": name });
    let ordered = |name: &str, order: u32| json!({ "name": name, "bootOrder": order });
    let cdrom = json!({ "name": "data", "cdrom": {} });
    for (volumes, devices, disks) in [
        (json!([root]), json!({}), json!([disk("root"), ours])),
        (json!([root, data]), json!({}), json!([disk("root"), ours])),
        (json!([scratch, root]), json!({}), json!([disk("root"), ours])),
        (
            json!([data, root]),
            json!({ "filesystems": [disk("data")] }),
            json!([disk("root"), ours]),
        ),
        (
            json!([data, root]),
            json!({ "disks": [disk("root")] }),
            json!([disk("root"), ours]),
        ),
        (
            json!([data, root]),
            json!({ "disks": [cdrom] }),
            json!([cdrom, disk("root"), ours]),
        ),
        (json!([seed, root]), json!({}), json!([disk("root")])),
        (
            json!([seed, root]),
            json!({ "disks": [disk("seed")] }),
            json!([disk("seed"), ordered("root", 1)]),
        ),
        (
            json!([root, seed]),
            json!({ "disks": [ordered("seed", 1), disk("root")] }),
            json!([disk("seed"), ordered("root", 1)]),
        ),
        (
            json!([root, scratch]),
            json!({ "disks": [disk("scratch")] }),
            json!([disk("scratch"), ordered("root", 1), ours]),
        ),
        (
            json!([data, root]),
            json!({ "disks": [disk("data"), ordered("root", 3)] }),
            json!([disk("data"), ordered("root", 3), ours]),
        ),
        (
            json!([root]),
            json!({ "interfaces": [ordered("pxe", 1)] }),
            json!([ours]),
        ),
        (json!([7]), json!({ "disks": [7] }), json!([7, ours])),
    ] {
        let spec = json!({ "volumes": volumes, "domain": { "devices": devices } });
        let vm = built("m", json!({ "template": { "spec": spec } })).unwrap();
        assert_eq!(
            vm["spec"]["template"]["spec"]["domain"]["devices"]["disks"], disks,
            "{spec}"
        );
    }
}

#[test]
fn only_a_name_with_a_dot_needs_a_hostname() {
    let hostname = |name| {
        let mut vm = built(name, json!({ "template": { "spec": {} } })).unwrap();
        vm["spec"]["template"]["spec"]["hostname"].take()
    };
    assert_eq!(hostname("prod-md-0-aaaaa"), Value::Null);
    assert!(
        hostname("prod.eu-md-0-aaaaa")
            .as_str()
            .unwrap()
            .starts_with("prod-eu-md-0-aaaaa-")
    );
}

#[test]
fn a_misshapen_template_is_explained() {
    for (name, spec, cause) in [
        ("m", json!(null), "template.spec is missing"),
        ("m", json!({ "template": "x" }), "template.spec is missing"),
        (
            "m",
            json!({ "template": { "spec": { "volumes": {} } } }),
            "`volumes` must be a list",
        ),
        (
            "m",
            json!({ "template": { "spec": { "domain": [] } } }),
            "`domain` must be an object",
        ),
        (&"m".repeat(64), json!({}), "63 characters"),
    ] {
        let error = built(name, spec).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
