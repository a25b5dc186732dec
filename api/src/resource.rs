/// Declares a kind, which is namespaced unless a scope follows its plural, or makes one of a struct.
///
/// kube's `CustomResource` derive insists on a `spec`, and the Go provider's users store
/// KubevirtClusters that have none.
#[macro_export]
macro_rules! resource {
    (
        $(#[$attribute:meta])*
        $kind:ident($spec:ty $(, $status:ty)?) in $group:literal, $version:literal, $plural:literal
    ) => {
        $crate::resource! { $(#[$attribute])* $kind($spec $(, $status)?) in $group, $version, $plural, NamespaceResourceScope }
    };
    (
        $(#[$attribute:meta])*
        $kind:ident($spec:ty $(, $status:ty)?) in $group:literal, $version:literal, $plural:literal, $scope:ident
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        pub struct $kind {
            #[serde(default)]
            pub metadata: kube::core::ObjectMeta,
            #[serde(default)]
            pub spec: $spec,
            $(pub status: Option<$status>,)?
        }

        $crate::resource! { impl $kind in $group, $version, $plural, $scope }
    };
    (impl $kind:ident in $group:literal, $version:literal, $plural:literal, $scope:ident) => {
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &'static str = if $group.is_empty() { $version } else { concat!($group, "/", $version) };
            const GROUP: &'static str = $group;
            const KIND: &'static str = stringify!($kind);
            const VERSION: &'static str = $version;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::$scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = kube::core::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
