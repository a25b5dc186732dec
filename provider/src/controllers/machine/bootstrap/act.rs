//! Copies a machine's bootstrap data into the Secret for its VM.

use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Error, Key};
use capkv_runtime::controller::pass::Staleness;
use k8s_openapi::api::core::v1::Secret;

use super::source;
use super::ssh::{account, check, keys};
use super::user_data::{self, Difference, UserData, invalid};
use crate::controllers::machine::scope::Scope;
use crate::controllers::machine::state::UserDataSync;
use crate::status::{Blocked, Failure, Reason, Verdict};

const MAX_SECRET_BYTES: usize = 1024 * 1024;

type Result<T> = std::result::Result<T, Failure>;

/// For a VM that is about to be made.
pub async fn write(scope: &Scope<'_>, UserData { source, target }: &UserData, is_unused: bool) -> Result<()> {
    let staleness = Staleness::default();
    let data = source::read(scope, source, &staleness).await?;
    if !create(scope, target, &data).await? {
        let existing = read(scope, target).await?;
        let existing = existing.ok_or_else(|| failed(target, &Error::other("it is being deleted")))?;
        let was_left_by_go = source::was_left_by_go(scope, &existing, &data).await;
        if let Some(conflict) = user_data::conflict(&existing, scope.machine(), was_left_by_go) {
            return Err(conflict.into());
        }
        update(scope, &existing, &data, is_unused).await?;
    }
    *scope.machine_state.user_data_sync.lock() = Some(UserDataSync {
        source: staleness,
        instance: None,
    });
    Ok(())
}

/// Keeps the Secret right for the VM's next start.
pub async fn refresh(
    scope: &Scope<'_>,
    UserData { source, target }: &UserData,
    instance: Option<String>,
) -> Result<()> {
    let staleness = Staleness::default();
    match source::read(scope, source, &staleness).await {
        Ok(data) => match read(scope, target).await? {
            Some(existing) if user_data::is_ours(&existing, scope.machine()) => {
                update(scope, &existing, &data, false).await?;
            }
            Some(_) => {}
            None => _ = create(scope, target, &data).await?,
        },
        // A VM that has its data loses nothing when the source goes.
        Err(Blocked::UntilChange(_)) => {}
        Err(blocked) => return Err(blocked.into()),
    }
    *scope.machine_state.user_data_sync.lock() = Some(UserDataSync {
        source: staleness,
        instance,
    });
    Ok(())
}

async fn read(scope: &Scope<'_>, key: &Key) -> Result<Option<Secret>> {
    scope
        .infra_client()?
        .get(key)
        .await
        .map_err(|error| failed(key, &error))
}

/// Returns false if the name is taken.
async fn create(scope: &Scope<'_>, key: &Key, source: &[u8]) -> Result<bool> {
    let owner = scope
        .seen
        .owner
        .as_deref()
        .ok_or_else(|| Error::other("the machine has no Machine"))?;
    let secret = user_data::new_secret(
        scope.machine(),
        owner,
        &key.name,
        source,
        render(scope, source).await?,
    );
    match scope
        .track(scope.infra_client()?.create::<Secret>(&key.namespace, &secret))
        .await
    {
        Ok(_) => Ok(true),
        Err(error) if error.is_conflict() => Ok(false),
        Err(error) => Err(failed(key, &error)),
    }
}

async fn update(scope: &Scope<'_>, existing: &Secret, source: &[u8], is_unused: bool) -> Result<()> {
    let data = match user_data::compare(existing, source, is_unused) {
        Difference::None => return Ok(()),
        Difference::Digest => None,
        Difference::Data => Some(render(scope, source).await?),
    };
    let patch = user_data::update(scope.machine(), source, data);
    scope
        .infra_client()?
        .merge(existing, &patch)
        .await
        .map_err(|error| failed(&Key::of(existing), &error))?;
    if existing.annotation(annotation::SOURCE_DIGEST).is_some() {
        let message = "The VM's next start has the new bootstrap data";
        scope
            .context
            .tell(scope.machine(), Reason::UserDataUpdated, message);
    }
    Ok(())
}

/// The bootstrap data, with the ssh check's account if the machine asks for it and the data can take one.
async fn render(scope: &Scope<'_>, source: &[u8]) -> Result<Vec<u8>> {
    let Some(cluster) = check::key_holder(&scope.seen).filter(|_| account::is_cloud_config(source)) else {
        return Ok(source.to_vec());
    };
    let keys = keys::read_or_make(scope.context, scope.pass, cluster).await?;
    let message = match account::add(source, &keys.authorized, &check::token(&scope.seen, &keys)) {
        Ok(data) if data.len() <= MAX_SECRET_BYTES => return Ok(data.into_bytes()),
        Ok(_) => {
            "With the ssh check's account the user data exceeds 1 MiB. Shorten it, or set checkStrategy to none".into()
        }
        Err(cause) => format!(
            "Cannot add the ssh check's account to the cloud-config: {cause}. Mend it, or set checkStrategy to none"
        ),
    };
    Err(Blocked::UntilChange(invalid(message)).into())
}

fn failed(key: &Key, error: &Error) -> Failure {
    Verdict::problem(
        Reason::UserDataFailed,
        format!("Cannot write Secret {key}: {error}"),
    )
    .into()
}
