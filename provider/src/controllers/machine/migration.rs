//! Starts and follows a live migration, for an evacuation or a resize.

use std::sync::Arc;

use capkv_api::kubevirt::{VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::label;
use capkv_runtime::client::{Error, Key, NewObject, Result};
use capkv_runtime::controller::cache::Health;
use kube::Resource;
use kube::core::ObjectMeta;
use serde::Serialize;

use super::scope::Scope;
use crate::vm::facts::owns;
use crate::vm::migration::Migration;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MigrationSpec<'a> {
    vmi_name: &'a str,
}

/// Also returns the object, if there is one.
pub async fn find(
    scope: &Scope<'_>,
    key: Option<Key>,
) -> (Migration, Option<Arc<VirtualMachineInstanceMigration>>) {
    let Some(key) = key else {
        return (Migration::Absent, None);
    };
    match read(scope, &key).await {
        Ok(found) => (found.as_deref().map_or(Migration::Absent, Migration::of), found),
        Err(_) => (Migration::Unseen, None),
    }
}

async fn read(scope: &Scope<'_>, key: &Key) -> Result<Option<Arc<VirtualMachineInstanceMigration>>> {
    let migrations = scope.infra()?.connection.migrations(scope.pass, &key.namespace);
    match migrations.health(scope.pass) {
        Health::Loading => return Err(Error::other("the watch is starting")),
        Health::Failing(error) if !error.is_forbidden() => return Err(error),
        Health::Synced | Health::Failing(_) => {}
    }
    match migrations.read(scope.pass, key, false).await {
        Err(error) if error.is_forbidden() => Ok(None),
        read => Ok(read?.filter(|migration| owns(scope.machine(), migration.as_ref()))),
    }
}

/// It is no error if the migration exists already.
pub async fn start(scope: &Scope<'_>, vmi: &VirtualMachineInstance, key: &Key) -> Result<()> {
    let machine = scope.machine();
    let metadata = ObjectMeta {
        name: Some(key.name.clone()),
        labels: Some(string_map([
            (label::MACHINE_NAME, machine.name()),
            (label::MACHINE_NAMESPACE, machine.ns()),
        ])),
        owner_references: vmi.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let migration =
        NewObject::of::<VirtualMachineInstanceMigration>(metadata, MigrationSpec { vmi_name: vmi.name() });
    let migrations = scope.infra()?.connection.migrations(scope.pass, &key.namespace);
    match migrations.create(scope.pass, &key.namespace, &migration).await {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}
