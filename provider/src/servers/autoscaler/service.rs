//! The protocol's methods.

use capkv_api::capi::PoolMember;
use capkv_api::meta::Meta;
use capkv_api::names;
use tonic::{Request, Response, Status};

use super::group::{self, Plan};
use super::pools::Pools;
use super::protocol::cloud_provider_server::CloudProvider;
use super::protocol::instance_status::State;
use super::protocol::*;

/// The one that the autoscaler's clusterapi provider uses.
const GPU_LABEL: &str = "cluster-api/accelerator";

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl CloudProvider for Pools {
    async fn node_groups(&self, _: Request<Empty>) -> Answer<Groups> {
        Ok(Groups {
            groups: self.groups()?.iter().map(describe).collect(),
        }
        .into())
    }

    async fn node_group_for_node(&self, request: Request<OneNode>) -> Answer<OneGroup> {
        let vm = request.get_ref().node.as_ref().and_then(group::vm_named_by);
        let has_it =
            |pool: &&group::Group| pool.members.iter().any(|member| Some(group::vm_of(member)) == vm);
        Ok(OneGroup {
            group: Some(
                self.groups()?
                    .iter()
                    .find(has_it)
                    .map(describe)
                    .unwrap_or_default(),
            ),
        }
        .into())
    }

    async fn gpu_label(&self, _: Request<Empty>) -> Answer<Label> {
        Ok(Label {
            label: GPU_LABEL.into(),
        }
        .into())
    }

    async fn get_available_gpu_types(&self, _: Request<Empty>) -> Answer<Empty> {
        Ok(Empty {}.into())
    }

    async fn cleanup(&self, _: Request<Empty>) -> Answer<Empty> {
        Ok(Empty {}.into())
    }

    async fn refresh(&self, _: Request<Empty>) -> Answer<Empty> {
        self.forget_deleted_machines();
        self.groups().map(|_| Empty {}.into())
    }

    async fn node_group_target_size(&self, request: Request<GroupId>) -> Answer<Size> {
        Ok(Size {
            target: self.group(&request.get_ref().id)?.deployment.spec.replicas,
        }
        .into())
    }

    async fn node_group_increase_size(&self, request: Request<Resize>) -> Answer<Empty> {
        let Resize { delta, id } = request.into_inner();
        self.resize(&id, |group| {
            Ok(Plan {
                patch: Some(group.increase(delta)?),
                ..Plan::default()
            })
        })
        .await?;
        Ok(Empty {}.into())
    }

    async fn node_group_delete_nodes(&self, request: Request<Removal>) -> Answer<Empty> {
        let Removal { nodes, id } = request.into_inner();
        self.resize(&id, |group| group.remove(&nodes))
            .await
            .map(|()| Empty {}.into())
    }

    async fn node_group_decrease_target_size(&self, request: Request<Resize>) -> Answer<Empty> {
        let Resize { delta, id } = request.into_inner();
        self.resize(&id, |group| group.decrease(delta))
            .await
            .map(|()| Empty {}.into())
    }

    /// A Machine's provider ID is known before it has one, so the autoscaler can give up on it by name.
    async fn node_group_nodes(&self, request: Request<GroupId>) -> Answer<Instances> {
        let pool = self.group(&request.get_ref().id)?;
        // The autoscaler removes what has failed, and stops scaling every group if it then may not.
        let mut removable = if self.is_paused(&pool) {
            0
        } else {
            pool.removable()
        };
        let mut instance = |member: &PoolMember| {
            let (state, failure) = match (pool.is_leaving(member), group::has_node(member)) {
                (true, _) => (State::Deleting, None),
                (false, true) => (State::Running, None),
                (false, false) => (State::Creating, self.failure(member).filter(|_| removable > 0)),
            };
            removable -= usize::from(failure.is_some());
            let status = Some(InstanceStatus {
                state: state.into(),
                failure,
            });
            Instance {
                id: names::provider_id(group::vm_of(member)),
                status,
            }
        };
        Ok(Instances {
            instances: pool.members.iter().map(|member| instance(member)).collect(),
        }
        .into())
    }

    async fn node_group_template_node_info(&self, request: Request<GroupId>) -> Answer<Template> {
        let node = self.node_template(&self.group(&request.get_ref().id)?)?;
        Ok(Template {
            old: Some(node.clone()),
            new: Some(node),
        }
        .into())
    }
}

fn describe(group: &group::Group) -> Group {
    let id = group.deployment.name().to_owned();
    Group {
        debug: format!("MachineDeployment {id}"),
        id,
        min_size: group.min,
        max_size: group.max,
    }
}
