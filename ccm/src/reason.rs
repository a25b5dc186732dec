//! The reason of every Event. Users and alerts match on these names, so none may change.

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
pub enum Reason {
    // Of a tenant's Service.
    EnsuringLoadBalancer,
    EnsuredLoadBalancer,
    UpdatedLoadBalancer,
    SyncLoadBalancerFailed,
    UnAvailableLoadBalancer,
    InfraWarning,
    DomainsNotServed,
    SettingsHeldBack,
    DeletingLoadBalancer,
    DeletedLoadBalancer,
    DeleteLoadBalancerFailed,

    // Of a Node.
    Synced,
    InstanceNotFound,
    NodeIPNotFound,
    ZoneUnknown,
    HostIDUnknown,
    DeletingNode,
    DeletingNodeFailed,

    // Of a fleet's Cluster.
    CloudControllerRefused,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_reason_is_explained() {
        let page = include_str!("../../docs/troubleshooting.md");
        let is_missing = |reason: &&Reason| !page.contains(&format!("`{}`", reason.as_str()));
        assert_eq!(
            Vec::from_iter(Reason::VARIANTS.iter().filter(is_missing)),
            [&Reason::Synced; 0]
        );
    }
}
