//! `create credentials` and `apply credentials`. The objects have the names that clusterkubevirtadm gave them.

use anyhow::{Context, Result, ensure};
use capkv_api::meta::{Meta, string_map};
use capkv_runtime::client::{Client, Key, Kind};
use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding, RoleRef, Subject};
use serde::Serialize;

use crate::output;
use crate::read::rights;
use crate::read::session::Session;

pub const ACCOUNT: &str = "capk-service-account";
const ROLE: &str = "capk-user-role";
const BINDING: &str = "capk-user-role-binding";
const TOKEN: &str = "capk-service-account-token";
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";
const TOKEN_ACCOUNT: &str = "kubernetes.io/service-account.name";

/// What to do if the namespace exists.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    Refuse,
    Update,
}

pub async fn run(session: &Session, existing: Existing) -> Result<()> {
    let (client, namespace) = (&session.reader.client, session.namespace.as_str());
    let key = |name| Key::new(namespace, name);
    let (_, is_new) = ensure(client, &Key::new("", namespace), Namespace::default()).await?;
    ensure!(
        is_new || existing == Existing::Update,
        "namespace {namespace} already exists; name a new one with -n, or use `capkv apply credentials -n {namespace}`"
    );
    ensure(client, &key(ACCOUNT), ServiceAccount::default()).await?;

    let wanted = Role {
        rules: Some(rights::infra_rules()?),
        ..Role::default()
    };
    let (role, _) = ensure(client, &key(ROLE), wanted.clone()).await?;
    if role.rules != wanted.rules {
        update(client, &role, &wanted).await?;
    }

    let account = Subject {
        kind: "ServiceAccount".into(),
        name: ACCOUNT.into(),
        namespace: Some(namespace.into()),
        api_group: None,
    };
    let role = RoleRef {
        api_group: "rbac.authorization.k8s.io".into(),
        kind: "Role".into(),
        name: ROLE.into(),
    };
    let mut wanted = RoleBinding {
        role_ref: role,
        subjects: Some(vec![account.clone()]),
        ..RoleBinding::default()
    };
    let (binding, _) = ensure(client, &key(BINDING), wanted.clone()).await?;
    ensure!(
        binding.role_ref == wanted.role_ref,
        "RoleBinding {} binds another role, which cannot be changed; delete it and try again",
        key(BINDING)
    );
    let subjects = binding.subjects.clone().unwrap_or_default();
    if !subjects.contains(&account) {
        wanted.subjects = Some([subjects, vec![account]].concat());
        update(client, &binding, &wanted).await?;
    }

    token_secret(client, namespace).await?;
    output::note(&format!(
        "The credentials are in place. Get them with `capkv get kubeconfig -n {namespace}`"
    ));
    Ok(())
}

/// Kubernetes no longer makes one by itself, and a requested token would expire under the controllers.
pub async fn token_secret(client: &Client, namespace: &str) -> Result<Key> {
    let key = Key::new(namespace, TOKEN);
    let mut wanted = Secret {
        type_: Some(TOKEN_TYPE.into()),
        ..Secret::default()
    };
    wanted.metadata.annotations = Some(string_map([(TOKEN_ACCOUNT, ACCOUNT)]));
    let (secret, _) = ensure(client, &key, wanted).await?;
    ensure!(
        secret.type_.as_deref() == Some(TOKEN_TYPE) && secret.annotation(TOKEN_ACCOUNT) == Some(ACCOUNT),
        "Secret {key} exists and is not a token of {ACCOUNT}; delete it and try again"
    );
    Ok(key)
}

/// Also returns whether the object is new.
async fn ensure<K: Kind + Serialize>(client: &Client, key: &Key, mut object: K) -> Result<(K, bool)> {
    let kind = K::kind(&());
    if let Some(existing) = client
        .get(key)
        .await
        .with_context(|| format!("cannot read {kind} {key}"))?
    {
        return Ok((existing, false));
    }
    object.meta_mut().name = Some(key.name.clone());
    let made = client
        .create(&key.namespace, &object)
        .await
        .with_context(|| format!("cannot create {kind} {key}"))?;
    output::note(&format!("Created {kind} {key}"));
    Ok((made, true))
}

async fn update<K: Kind + Serialize>(client: &Client, seen: &K, patch: &K) -> Result<()> {
    let name = format!("{} {}", K::kind(&()), Key::of(seen));
    client
        .merge(seen, patch)
        .await
        .with_context(|| format!("cannot update {name}"))?;
    output::note(&format!("Updated {name}"));
    Ok(())
}
