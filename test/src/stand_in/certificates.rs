//! In place of cert-manager: fills each Certificate's Secret, and injects its authority where asked.

use anyhow::Result;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Task, control, itself};
use crate::api::{Api, encode, items, text};
use crate::kinds::{CERTIFICATE, CRD, Kind, MUTATING_WEBHOOKS, SECRET, VALIDATING_WEBHOOKS};
use crate::pki;

const INJECT_FROM: &str = "cert-manager.io/inject-ca-from";
const INJECTABLE: [Kind; 3] = [CRD, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS];

pub fn start(api: &Api) -> Task {
    let asks = |object: &DynamicObject| {
        object
            .metadata
            .annotations
            .as_ref()?
            .get(INJECT_FROM)
            .and(itself(object))
    };
    let sources = [
        (CERTIFICATE, itself as fn(&DynamicObject) -> _),
        (CRD, asks),
        (MUTATING_WEBHOOKS, asks),
        (VALIDATING_WEBHOOKS, asks),
    ];
    control("certificates", api, &sources, |api, name| async move {
        if api.namespace.is_empty() {
            inject(&api, &name).await
        } else {
            issue(&api, &name).await
        }
    })
}

async fn issue(api: &Api, name: &str) -> Result<()> {
    let Some(certificate) = api.find(CERTIFICATE, name).await? else {
        return Ok(());
    };
    let identity = pki::issue(items(&certificate["spec"]["dnsNames"]).iter().map(text))?;
    let data = json!({
        "ca.crt": encode(identity.authority),
        "tls.crt": encode(identity.certificate),
        "tls.key": encode(identity.key),
    });
    api.ensure(
        SECRET,
        text(&certificate["spec"]["secretName"]),
        json!({ "data": data }),
    )
    .await
    .map(drop)
}

async fn inject(api: &Api, name: &str) -> Result<()> {
    for kind in INJECTABLE {
        let Some(object) = api.find(kind, name).await? else {
            continue;
        };
        let Some((namespace, source)) = text(&object["metadata"]["annotations"][INJECT_FROM]).split_once('/')
        else {
            continue;
        };
        let certificate = api.within(namespace).get(CERTIFICATE, source).await?;
        let secret = api
            .within(namespace)
            .get(SECRET, text(&certificate["spec"]["secretName"]))
            .await?;
        let mut injected = object.clone();
        let clients: Vec<&mut Value> = match kind {
            CRD => injected
                .pointer_mut("/spec/conversion/webhook")
                .into_iter()
                .collect(),
            _ => injected["webhooks"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .collect(),
        };
        clients
            .into_iter()
            .for_each(|client| client["clientConfig"]["caBundle"] = secret["data"]["ca.crt"].clone());
        if injected != object {
            api.patch(kind, name, injected).await?;
        }
    }
    Ok(())
}
