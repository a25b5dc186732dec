//! The reason of every condition and Event. Users and alerts match on these names, so none may change.

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
pub enum Reason {
    // Of clusters and machines alike.
    Ready,
    Deleting,
    DeletionFailed,
    Abandoned,
    InvalidInfraCredentials,
    InvalidNamespace,
    NamespaceNotAllowed,
    InfraClusterUnreachable,
    InfraClusterChanged,
    StaleOwner,
    TenantUnreachable,
    Polling,

    // Of a KubevirtCluster and its API Service.
    WaitingForCluster,
    InvalidClusterName,
    WaitingForLoadBalancer,
    LoadBalancerAvailable,
    LoadBalancerProvisioningFailed,
    ServiceCreated,
    ServiceDeleted,
    ServiceNameConflict,
    ServiceNotWanted,
    ServiceTerminating,
    ServiceUpdateFailed,
    WouldLoseEndpoint,
    EndpointAddressLost,
    BackendNotAllowed,
    BackendsFailed,
    MirrorsLeft,
    VolumesDeleted,
    VolumesKept,
    QuorumOnOneHost,

    // Of a KubevirtCluster's isolation.
    Isolated,
    PartlyIsolated,
    InvalidIsolation,
    NetworkPolicyFailed,
    NetworkPolicyLeft,

    // Of a KubevirtCluster's add-ons and images.
    AddonsInstalled,
    InvalidAddons,
    AddonsFailed,
    ImageCacheFailed,
    ImageDeleted,

    // Of a machine, until its VM is made.
    WaitingForMachine,
    WaitingForClusterInfrastructure,
    WaitingForControlPlaneAvailable,
    WaitingForBootstrapData,
    WaitingForNetworkPolicy,
    InvalidBootstrapData,
    UserDataFailed,
    UserDataNameConflict,
    UserDataUpdated,
    WaitingForNetworkData,
    InvalidNetworkData,
    NetworkDataFailed,
    WaitingForIPAddress,
    IPAddressUnavailable,
    IPAddressClaimFailed,
    InvalidVMTemplate,
    VMCreated,
    VMCreateFailed,
    VMNameConflict,
    NamespaceConflict,
    ClusterNameConflict,
    UnknownFailureDomain,
    FailureDomainConflict,

    // Of a VM and its guest.
    NotDelivered,
    DeliveredToSeveral,
    DVPending,
    DVNotReady,
    DVImagePullFailed,
    DVFailed,
    VMNotReady,
    VMStartFailed,
    Unschedulable,
    WaitingForAddress,
    Bootstrapping,
    BootstrapCheckSkipped,
    BootstrapExecSucceeded,
    InvalidSSHKeys,
    WrongGuest,
    VMProvisioned,
    VMNotFound,
    VMTerminal,
    VMRestarted,
    VMDeleted,

    // Of a machine's Node.
    WaitingForNode,
    SettingProviderID,
    ProviderIDSet,
    ForeignProviderID,
    NodeUpdated,
    VersionMismatch,

    // Of a member of the control plane.
    DiskLost,
    AddressChanged,
    RestartNotPrevented,
    BehindMasquerade,

    // Of leaving a host.
    EvacuationQueued,
    EvacuationBlocked,
    Migrating,
    MigrationNotStarted,
    MigrationOverQuota,
    MigrationRefused,
    MigrationTimedOut,
    Cordoned,
    Draining,
    WaitingForReplacement,
    Restarting,
    Stopping,
    Uncordoned,
    UncordonFailed,

    // Of a live resize.
    ResizeDeclined,
    Resizing,
    Resized,
    ResizeFailed,

    // Of replacing and remediating.
    RemediationRequested,
    RemediationWithdrawn,
    WaitingForQuorum,
    RestartFailed,
    HandedBack,

    // Of a template.
    CapacityKnown,
    InstancetypeUnknown,
    MemoryNotStated,
    VMAccepted,
    VMNotTried,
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
        let page = include_str!("../../../docs/troubleshooting.md");
        let is_missing = |reason: &&Reason| !page.contains(&format!("`{}`", reason.as_str()));
        assert_eq!(
            Vec::from_iter(Reason::VARIANTS.iter().filter(is_missing)),
            [&Reason::Ready; 0]
        );
    }
}
