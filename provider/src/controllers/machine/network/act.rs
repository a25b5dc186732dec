//! Writes a machine's address claims and network data.

use capkv_api::ipam::IPAddressClaim;
use capkv_api::meta::Meta;
use capkv_api::names::finalizer;
use capkv_runtime::client::{Key, NewObject, Patch};
use k8s_openapi::api::core::v1::Secret;

use super::decide::{claim_failed, owners, write_failed};
use super::observe::claims;
use crate::controllers::machine::action::ClaimSpec;
use crate::controllers::machine::scope::Scope;
use crate::status::Failure;

type Result<T> = std::result::Result<T, Failure>;

pub async fn create_claim(scope: &Scope<'_>, claim: &NewObject<ClaimSpec>) -> Result<()> {
    let key = Key::new(
        scope.machine().ns(),
        claim.metadata.name.as_deref().unwrap_or_default(),
    );
    let created = scope
        .track(claims(scope).create(scope.pass, &key.namespace, claim))
        .await;
    created.map_err(|error| claim_failed(format!("Cannot create IPAddressClaim {key}: {error}")))?;
    Ok(())
}

pub async fn own_claim(scope: &Scope<'_>, claim: &IPAddressClaim) -> Result<()> {
    claims(scope)
        .merge(scope.pass, claim, &Patch::new().owners(owners(scope.machine())))
        .await?;
    Ok(())
}

/// The owner is set too, so that the claim is collected once the machine has gone.
pub async fn release_claim(scope: &Scope<'_>, claim: &IPAddressClaim) -> Result<()> {
    let patch = Patch::new()
        .remove_finalizer(claim, finalizer::MACHINE)
        .owners(owners(scope.machine()));
    match scope.context.client.merge(claim, &patch).await {
        Ok(_) => Ok(()),
        Err(error) if error.is_conflict() => Err(error.into()),
        Err(error) => Err(claim_failed(format!("Cannot release {}: {error}", Key::of(claim))).into()),
    }
}

pub async fn create_secret(scope: &Scope<'_>, secret: &Secret) -> Result<()> {
    let key = Key::new(scope.namespace()?, secret.name());
    let created = scope
        .track(scope.infra_client()?.create::<Secret>(&key.namespace, secret))
        .await;
    created.map_err(|error| write_failed(&key, error))?;
    Ok(())
}

pub async fn update_secret(scope: &Scope<'_>, old: &Secret, new: &Secret) -> Result<()> {
    scope
        .infra_client()?
        .merge(old, new)
        .await
        .map_err(|error| write_failed(&Key::of(old), error))?;
    Ok(())
}
