use serde_json::Value;

#[test]
fn the_stored_crds_are_current() {
    let stored: Vec<Value> = serde_saphyr::from_multiple(include_str!("../../config/crd/crds.yaml")).unwrap();
    assert!(
        stored == capkv_api::crds(),
        "config/crd/crds.yaml is stale; run `make generate`"
    );
}

#[test]
fn every_field_is_described() {
    fn check(path: &str, schema: &Value) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            if path.contains('.') || name != "metadata" {
                assert!(
                    field["description"].is_string(),
                    "{path}.{name} has no description"
                );
            }
            check(&format!("{path}.{name}"), field.get("items").unwrap_or(field));
        }
    }
    for crd in capkv_api::crds() {
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        check(crd["spec"]["names"]["kind"].as_str().unwrap(), schema);
    }
}
