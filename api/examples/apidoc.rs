//! Prints the fields of the CRDs as Markdown; `make generate` stores it as `docs/api.md`.

use serde_json::Value;

fn main() {
    println!("# API reference\n\nGenerated from `api/` by `make generate`. Every kind is namespaced, at");
    println!(
        "`infrastructure.cluster.x-k8s.io/v1alpha1`. A field marked * is required where its parent is given."
    );
    for crd in capkv_api::crds() {
        let (kind, schema) = (
            text(&crd["spec"]["names"]["kind"]),
            &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
        );
        println!(
            "\n## {kind}\n\n{}\n\n| Field | Type | Meaning |\n|---|---|---|",
            text(&schema["description"])
        );
        for part in ["spec", "status"] {
            print_fields(part, &schema["properties"][part]);
        }
    }
}

fn print_fields(path: &str, schema: &Value) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let description = text(&field["description"]);
        if description == "Accepted and not used." {
            continue;
        }
        let (suffix, inner) = field.get("items").map_or(("", field), |items| ("[]", items));
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|all| all.iter().any(|required| required == name));
        let path = format!("{path}.{name}{suffix}");
        println!(
            "| `{path}`{} | {} | {description} |",
            if is_required { " *" } else { "" },
            text(&inner["type"])
        );
        // A template's spec is listed under its own kind, and conditions have the standard shape.
        if !["spec.template.spec", "status.conditions[]"].contains(&path.as_str()) {
            print_fields(&path, inner);
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
