//! What `doctor` reads, beyond the survey.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use anyhow::{Context, Result};
use capkv_api::capi::MachineDeployment;
use capkv_api::kubevirt::{DataVolume, VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::{CheckStrategy, KubevirtMachineTemplate};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::label;
use capkv_api::program::PROVIDER;
use capkv_runtime::client::Key;
use capkv_runtime::client::{kubeconfig, secret};
use capkv_runtime::infra::Location;
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{Node, Secret, Service, ServiceAccount};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use k8s_openapi::api::storage::v1::StorageClass;
use russh::keys::decode_secret_key;

use super::findings::Findings;
use super::flags::flag;
use crate::flags::Doctor;
use crate::output;
use crate::read::inventory::{InfraTarget, Inventory, find};
use crate::read::kinds::{Cluster, KubeVirt, KubevirtMachine, Status, VirtApi};
use crate::read::reader::{Reader, Seen, known};
use crate::read::rights::{self, Right};
use crate::read::session::Session;
use crate::read::survey::{CLUSTERS_AT_ONCE, InfraSnapshot, Survey, is_mirror};

const PROVIDER_ACCOUNT: &str = "capk-manager";

pub struct Facts {
    /// Empty for all namespaces.
    pub scope: String,
    pub survey: Survey,
    /// Of all namespaces. It is read last, so that the owner of anything new is in it.
    pub everyone: Seen<Inventory>,
    pub has_cluster_api: bool,
    pub provider: Provider,
    /// By infra Secret, for the clusters that answered.
    pub infras: BTreeMap<Option<Key>, Infra>,
    pub namespaces: BTreeMap<InfraTarget, Namespace>,
    /// Whether each key Secret that an ssh check would use holds a key that it takes.
    pub ssh_keys: BTreeMap<Key, Seen<bool>>,
    pub ccms: Seen<Vec<Deployment>>,
    /// The machine that each MachineDeployment would make next, since it may have none now.
    pub planned: Seen<Vec<(Key, KubevirtMachine)>>,
}

pub struct Provider {
    pub key: Key,
    pub deployment: Seen<Option<Deployment>>,
    /// `None` if its ServiceAccount does not exist.
    pub lacking: Seen<Option<Vec<Right>>>,
}

pub struct Infra {
    pub has_vms: Seen<bool>,
    pub has_instances: Seen<bool>,
    pub has_cdi: Seen<bool>,
    pub installations: Seen<Vec<KubeVirt>>,
    /// An error if virt-api does not answer. Any credentials may ask.
    pub has_virt_api: Seen<bool>,
    /// Empty if no installation was seen.
    pub components: Seen<Vec<Component>>,
    pub nodes: Seen<Vec<Node>>,
    pub service_ranges: Seen<Vec<ServiceCIDR>>,
    pub storage_classes: Seen<Vec<StorageClass>>,
    /// Of all namespaces.
    pub services: Seen<Vec<Service>>,
    /// Of all namespaces. Read only where the Go CCM has mirrors, or if some cluster is isolated.
    pub daemon_sets: Seen<Vec<DaemonSet>>,
}

/// A program without which KubeVirt runs no new VM.
pub struct Component {
    pub key: Key,
    pub is_available: bool,
}

pub struct Namespace {
    /// What the infra Secret may not do there.
    pub lacking: Seen<Vec<Right>>,
    /// Those with user data or network data, without it.
    pub secrets: Seen<Vec<Secret>>,
}

impl Facts {
    pub async fn gather(session: &Session, options: &Doctor) -> Result<Self> {
        let management = &session.reader;
        let scope = if options.all_namespaces {
            ""
        } else {
            &session.namespace
        };
        let (has_cluster_api, runs_vms, inventory) = tokio::try_join!(
            management.serves::<Cluster>(),
            management.serves::<VirtualMachine>(),
            Inventory::read(management, scope),
        )
        .with_context(|| format!("cannot read {}", management.client.server()))?;

        let planned = management
            .list_if_served(scope)
            .await
            .map(|templates| plan(&inventory, &templates));
        let intended = known(&planned)
            .iter()
            .map(|(_, machine)| inventory.machine_location(machine));
        let unused = options
            .infra_secret
            .iter()
            .map(|name| Some(Key::new(&session.namespace, name)));
        let here = runs_vms.then(|| Location {
            secret: None,
            namespace: Some(scope.into()),
        });
        let extra = unused
            .map(|secret| Location {
                secret,
                namespace: None,
            })
            .chain(here)
            .chain(intended)
            .collect();
        let (survey, readers) = Survey::take(management, inventory, extra).await;
        let own = own_readers(&options.infra_kubeconfig, management, readers.values())?;
        let widest = |reader: &Reader| {
            own.iter()
                .find(|own| own.client.server() == reader.client.server())
                .unwrap_or(reader)
                .clone()
        };

        let infras = stream::iter(&readers)
            .map(async |(secret, reader)| {
                (
                    secret.clone(),
                    Infra::read(&widest(reader), is_any_isolated(&survey)).await,
                )
            })
            .buffer_unordered(CLUSTERS_AT_ONCE);
        let wanted = rights::spell_out(&rights::infra_rules()?);
        let places = survey.sites.iter().filter(|(_, site)| site.is_ok());
        let places = places.filter_map(|(place, _)| Some((place, readers.get(&place.secret)?)));
        let namespaces = stream::iter(places).then(async |(place, reader)| {
            let (inspector, wanted) = (
                widest(reader),
                wanted.iter().filter(|right| needs(&survey, place, right)),
            );
            let (lacking, secrets) = tokio::join!(
                reader.lacking(wanted.cloned().collect(), &place.namespace, None),
                guest_secrets(&inspector, &place.namespace),
            );
            (place.clone(), Namespace { lacking, secrets })
        });
        let (infras, namespaces, provider, ssh_keys, ccms) = tokio::join!(
            infras.collect(),
            namespaces.collect(),
            Provider::read(management, &options.provider_namespace),
            ssh_keys(management, &survey.inventory),
            management.list(scope, label::TEMPLATE_KIND),
        );
        let (everyone, provider) = (Inventory::read(management, "").await, provider?);
        Ok(Self {
            scope: scope.into(),
            survey,
            everyone,
            has_cluster_api,
            provider,
            infras,
            namespaces,
            ssh_keys,
            ccms,
            planned,
        })
    }

    /// The places that answered. Each other one leaves the check incomplete.
    pub fn sites(&self, findings: &mut Findings) -> Vec<(&InfraTarget, &InfraSnapshot, &Infra)> {
        if self.survey.sites.is_empty() {
            findings.not_checked(
                "",
                "No infra cluster is known",
                "Name its Secret with --infra-secret",
            );
        }
        self.survey
            .sites
            .keys()
            .filter_map(|place| self.site(place, findings))
            .collect()
    }

    pub fn site<'a>(
        &'a self,
        place: &'a InfraTarget,
        findings: &mut Findings,
    ) -> Option<(&'a InfraTarget, &'a InfraSnapshot, &'a Infra)> {
        let found = self.survey.site(place).ok().zip(self.infras.get(&place.secret));
        if found.is_none() {
            findings.not_checked(
                place.cluster(),
                "It could not be read",
                "See the check `credentials`",
            );
        }
        found.map(|(site, infra)| (place, site, infra))
    }

    /// Whether Clusters and Machines could be read.
    pub fn sees_cluster_api(&self, findings: &mut Findings) -> bool {
        if !self.has_cluster_api {
            findings.not_checked(
                "",
                "Clusters and Machines could not be read",
                "See the check `cluster-api`",
            );
        }
        self.has_cluster_api
    }
}

/// Each machine comes with its template's key.
fn plan(inventory: &Inventory, templates: &[KubevirtMachineTemplate]) -> Vec<(Key, KubevirtMachine)> {
    let next = |pool: &MachineDeployment| {
        let spec = &pool.spec.template.spec;
        let reference =
            Some(&spec.infrastructure_ref).filter(|reference| reference.kind == "KubevirtMachineTemplate")?;
        let template = find(templates, pool.ns(), &reference.name)?;
        let mut machine = KubevirtMachine {
            spec: template.spec.template.spec.clone(),
            status: Some(Status {
                failure_domain: spec.failure_domain.clone(),
                ..Status::default()
            }),
            ..KubevirtMachine::default()
        };
        machine.metadata.namespace = Some(pool.ns().into());
        machine.metadata.labels = Some(string_map([(
            label::CLUSTER_NAME,
            pool.spec.cluster_name.as_str(),
        )]));
        Some((Key::of(template), machine))
    };
    inventory.pools.iter().filter_map(next).collect()
}

fn needs(survey: &Survey, place: &InfraTarget, right: &Right) -> bool {
    place.secret.is_some()
        && match (right.group.as_str(), right.resource.as_str()) {
            (_, "virtualmachines" | "secrets") => true,
            (_, "networkpolicies") => is_any_isolated(survey) && !survey.only_delivers(place),
            (group, _) if group.ends_with("kubevirt.io") => !survey.only_delivers(place),
            _ => survey.holds_services(place),
        }
}

fn is_any_isolated(survey: &Survey) -> bool {
    let clusters = &survey.inventory.kubevirt_clusters;
    clusters.iter().any(|object| object.spec.isolation.is_some())
}

fn own_readers<'a>(
    files: &[PathBuf],
    management: &Reader,
    known: impl Iterator<Item = &'a Reader> + Clone,
) -> Result<Vec<Reader>> {
    let open = |file: &PathBuf| {
        let client = kubeconfig::connect(Some(file), None)?;
        if known
            .clone()
            .all(|other| other.client.server() != client.server())
        {
            let (file, server) = (file.display(), client.server());
            output::note(&format!(
                "warning: {file} is not used, since no working infra Secret leads to {server}"
            ));
        }
        Ok(Reader {
            client,
            ..*management
        })
    };
    files.iter().map(open).collect()
}

impl Provider {
    /// Whether its Deployment runs another program than capkv.
    pub fn is_foreign(&self) -> bool {
        self.deployment
            .iter()
            .flatten()
            .any(|deployment| !is_capkv(deployment))
    }

    async fn read(management: &Reader, namespace: &str) -> Result<Self> {
        let everywhere = rights::spell_out(&rights::provider_rules()?);
        let at_home = rights::spell_out(&rights::election_rules()?);
        let key = Key::new(namespace, PROVIDER);
        let deployment = management.get::<Deployment>(&key).await;
        let pod = deployment
            .iter()
            .flatten()
            .find_map(|deployment| deployment.spec.as_ref()?.template.spec.as_ref());
        let account = pod
            .and_then(|pod| pod.service_account_name.as_deref())
            .unwrap_or(PROVIDER_ACCOUNT);
        let account = Key::new(namespace, account);
        let watched = deployment
            .iter()
            .flatten()
            .find_map(|deployment| flag(deployment, "--namespace"))
            .unwrap_or_default();
        let review = async {
            if management.get::<ServiceAccount>(&account).await?.is_none() {
                return Ok(None);
            }
            let (named, general) = everywhere.into_iter().partition(|right| !right.name.is_empty());
            let mut lacking = Vec::new();
            for (rights, namespace) in [(general, watched), (named, ""), (at_home, namespace)] {
                lacking.extend(management.lacking(rights, namespace, Some(&account)).await?);
            }
            Ok(Some(lacking))
        };
        let lacking = review.await;
        Ok(Self {
            key,
            deployment,
            lacking,
        })
    }
}

/// Its image also has the Go provider's command, so either may tell.
fn is_capkv(deployment: &Deployment) -> bool {
    let mut containers = deployment
        .spec
        .iter()
        .flat_map(|spec| &spec.template.spec)
        .flat_map(|pod| &pod.containers);
    containers.any(|container| {
        container
            .image
            .iter()
            .chain(container.command.iter().flatten())
            .any(|word| word.contains("capkv"))
    })
}

impl Infra {
    async fn read(reader: &Reader, is_any_isolated: bool) -> Self {
        let (has_vms, has_instances, has_cdi, installations, nodes, service_ranges, services) = tokio::join!(
            reader.serves::<VirtualMachine>(),
            reader.serves::<VirtualMachineInstance>(),
            reader.serves::<DataVolume>(),
            reader.list_if_served(""),
            reader.list("", ""),
            reader.list_if_served(""),
            reader.list("", ""),
        );
        let (has_virt_api, storage_classes, components) = tokio::join!(
            reader.serves::<VirtApi>(),
            reader.list("", ""),
            components(reader, known(&installations))
        );
        let has_selector = |service: &Service| service.spec.iter().any(|spec| spec.selector.is_some());
        let daemon_sets = match &services {
            _ if is_any_isolated => reader.list("", "").await,
            Ok(all)
                if all
                    .iter()
                    .any(|service| is_mirror(service) && has_selector(service)) =>
            {
                reader.list("", "").await
            }
            Ok(_) => Ok(Vec::new()),
            Err(error) => Err(error.clone()),
        };
        Self {
            daemon_sets,
            has_vms,
            has_instances,
            has_cdi,
            installations,
            has_virt_api,
            components,
            nodes,
            service_ranges,
            storage_classes,
            services,
        }
    }
}

/// The KubeVirt object's own conditions are not enough: they stay as they are when its operator is down too.
async fn components(reader: &Reader, installations: &[KubeVirt]) -> Seen<Vec<Component>> {
    let Some(installation) = active(installations) else {
        return Ok(Vec::new());
    };
    let [api, controller, handler] =
        ["virt-api", "virt-controller", "virt-handler"].map(|name| Key::new(installation.ns(), name));
    let replicas = async |key| {
        reader
            .get::<Deployment>(key)
            .await
            .map(|found| found.and_then(|deployment| deployment.status?.available_replicas))
    };
    let (apis, controllers, handlers) = tokio::try_join!(
        replicas(&api),
        replicas(&controller),
        reader.get::<DaemonSet>(&handler)
    )?;
    let handlers = handlers.and_then(|daemons| daemons.status?.number_available);
    let counts = [(&api, apis), (&controller, controllers), (&handler, handlers)];
    Ok(counts
        .map(|(key, count)| Component {
            key: key.clone(),
            is_available: count > Some(0),
        })
        .into())
}

/// KubeVirt's operator acts on one object only, and gives no other a version.
pub fn active(installations: &[KubeVirt]) -> Option<&KubeVirt> {
    let has_version = |installation: &&KubeVirt| {
        installation
            .status
            .iter()
            .any(|status| !status.observed_kube_virt_version.is_empty())
    };
    installations.iter().find(has_version).or(installations.first())
}

async fn guest_secrets(reader: &Reader, namespace: &str) -> Seen<Vec<Secret>> {
    let (mut found, network_data) = tokio::try_join!(
        reader.list::<Secret>(namespace, label::CLUSTER_NAME),
        reader.list::<Secret>(namespace, label::MACHINE_NAME),
    )?;
    found
        .retain(|secret| secret.name().ends_with("-userdata") && secret::value(secret, "userdata").is_some());
    found.extend(network_data);
    Ok(found
        .into_iter()
        .map(|secret| Secret { data: None, ..secret })
        .collect())
}

async fn ssh_keys(management: &Reader, inventory: &Inventory) -> BTreeMap<Key, Seen<bool>> {
    let mut verdicts = BTreeMap::new();
    for machine in inventory
        .kubevirt_machines
        .iter()
        .filter(|machine| machine.spec.check_strategy() == CheckStrategy::Ssh)
    {
        let Some(cluster) = inventory.parent(machine) else {
            continue;
        };
        let stated = cluster
            .spec
            .ssh_keys
            .as_ref()
            .and_then(|keys| keys.data_secret_name.as_deref());
        let Some(key) = stated
            .filter(|name| !name.is_empty())
            .map(|name| Key::new(cluster.ns(), name))
        else {
            continue;
        };
        if let Entry::Vacant(entry) = verdicts.entry(key.clone()) {
            // The provider makes the usual one if it is missing.
            let is_usual = key.name == format!("{}-ssh-keys", cluster.name());
            let read = management.get::<Secret>(&key).await;
            entry.insert(read.map(|secret| secret.as_ref().map_or(is_usual, holds_usable_key)));
        }
    }
    verdicts
}

fn holds_usable_key(secret: &Secret) -> bool {
    let pem = String::from_utf8_lossy(secret::value(secret, "key").unwrap_or_default());
    decode_secret_key(&pem, None).is_ok_and(|key| !key.algorithm().is_rsa())
}
