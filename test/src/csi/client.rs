//! Calls a CSI driver as its sidecars and a kubelet do.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::grpc::{self, Fields};
use crate::wait::{PATIENCE, eventually};

pub const MIB: i64 = 1 << 20;

#[derive(Clone)]
pub struct Csi {
    channel: Channel,
    patience: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub id: String,
    pub bytes: i64,
    pub context: BTreeMap<String, String>,
    pub place: BTreeMap<String, String>,
}

/// A volume capability.
#[derive(Clone, Copy, Debug)]
pub enum Use<'a> {
    Block,
    SharedBlock,
    /// With its type and its mount options.
    Filesystem(&'a str, &'a [&'a str]),
}

pub const EXT4: Use = Use::Filesystem("ext4", &[]);

/// What a new volume is to be.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    pub bytes: i64,
    pub usage: Use<'a>,
    pub parameters: &'a [(&'a str, &'a str)],
    pub snapshot: &'a str,
    pub clone_of: &'a str,
    /// The labels of the Node that is to use it.
    pub place: &'a [(&'a str, &'a str)],
}

pub const SMALL: Wanted = Wanted {
    bytes: 64 * MIB,
    usage: EXT4,
    parameters: &[],
    snapshot: "",
    clone_of: "",
    place: &[],
};

fn message() -> Fields {
    Fields::default()
}

fn size(bytes: i64) -> Vec<u8> {
    message().with_number(1, bytes).0
}

impl Use<'_> {
    fn encoded(self) -> Vec<u8> {
        let form = match self {
            Self::Block | Self::SharedBlock => message().with(1, ""),
            Self::Filesystem(kind, options) => message().with(
                2,
                options
                    .iter()
                    .fold(message().with(1, kind), |mount, option| mount.with(2, option))
                    .0,
            ),
        };
        form.with(
            3,
            message()
                .with_number(1, if matches!(self, Self::SharedBlock) { 5 } else { 1 })
                .0,
        )
        .0
    }
}

impl Volume {
    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.context
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl Csi {
    /// Returns once the driver answers at this `--endpoint`.
    pub async fn connect(endpoint: &str) -> Result<Self> {
        let channel =
            tonic::transport::Endpoint::try_from(endpoint.replace("tcp://", "http://"))?.connect_lazy();
        let csi = Self {
            channel,
            patience: PATIENCE,
        };
        eventually(async || Ok(csi.call("Identity/Probe", message()).await?)).await?;
        Ok(csi)
    }

    /// One whose calls have a short deadline, for those that are not to end by themselves.
    pub fn impatient(&self) -> Self {
        self.with_deadline(Duration::from_secs(3))
    }

    pub fn with_deadline(&self, patience: Duration) -> Self {
        Self {
            patience,
            ..self.clone()
        }
    }

    pub async fn call(&self, method: &str, fields: Fields) -> Result<Fields, Status> {
        let mut request = Request::new(fields);
        request.set_timeout(self.patience);
        grpc::call(self.channel.clone(), &format!("/csi.v1.{method}"), request).await
    }

    pub async fn create(&self, name: &str, wanted: Wanted<'_>) -> Result<Volume, Status> {
        let mut request = message()
            .with(1, name)
            .with(2, size(wanted.bytes))
            .with(3, wanted.usage.encoded());
        for (number, source) in [(1, wanted.snapshot), (2, wanted.clone_of)] {
            if !source.is_empty() {
                request = request.with(6, message().with(number, message().with(1, source).0).0);
            }
        }
        if !wanted.place.is_empty() {
            request = request.with(
                7,
                message()
                    .with(1, message().with_map(1, wanted.place.iter().copied()).0)
                    .0,
            );
        }
        let made = self
            .call(
                "Controller/CreateVolume",
                request.with_map(4, wanted.parameters.iter().copied()),
            )
            .await?
            .at(&[1]);
        Ok(Volume {
            id: made.text(&[2]),
            bytes: made.number(1) as i64,
            context: made.map(3, &[2]),
            place: made.at(&[5]).map(1, &[2]),
        })
    }

    pub async fn delete(&self, volume: &Volume) -> Result<(), Status> {
        self.call("Controller/DeleteVolume", message().with(1, &volume.id))
            .await
            .map(drop)
    }

    pub async fn attach(&self, volume: &Volume, node: &str, usage: Use<'_>) -> Result<(), Status> {
        self.attach_as(volume, node, usage, false).await
    }

    pub async fn attach_as(
        &self,
        volume: &Volume,
        node: &str,
        usage: Use<'_>,
        is_read_only: bool,
    ) -> Result<(), Status> {
        let request = message()
            .with(1, &volume.id)
            .with(2, node)
            .with(3, usage.encoded());
        let request = request
            .with_number(4, is_read_only.into())
            .with_map(6, volume.pairs());
        self.call("Controller/ControllerPublishVolume", request)
            .await
            .map(drop)
    }

    pub async fn detach(&self, volume: &Volume, node: &str) -> Result<(), Status> {
        self.call(
            "Controller/ControllerUnpublishVolume",
            message().with(1, &volume.id).with(2, node),
        )
        .await
        .map(drop)
    }

    pub async fn expand(&self, volume: &Volume, bytes: i64) -> Result<i64, Status> {
        let request = message().with(1, &volume.id).with(2, size(bytes));
        Ok(self
            .call("Controller/ControllerExpandVolume", request)
            .await?
            .number(1) as i64)
    }

    /// Returns the snapshot's ID and size.
    pub async fn snapshot(&self, name: &str, volume: &Volume, class: &str) -> Result<(String, i64), Status> {
        let request = message()
            .with(1, &volume.id)
            .with(2, name)
            .with_map(4, [("infraSnapshotClassName", class)]);
        let taken = self.call("Controller/CreateSnapshot", request).await?.at(&[1]);
        Ok((taken.text(&[2]), taken.number(1) as i64))
    }

    pub async fn delete_snapshot(&self, id: &str) -> Result<(), Status> {
        self.call("Controller/DeleteSnapshot", message().with(1, id))
            .await
            .map(drop)
    }

    pub async fn stage(&self, volume: &Volume, path: &str, usage: Use<'_>) -> Result<(), Status> {
        let request = message()
            .with(1, &volume.id)
            .with(3, path)
            .with(4, usage.encoded());
        self.call("Node/NodeStageVolume", request.with_map(6, volume.pairs()))
            .await
            .map(drop)
    }

    pub async fn publish(
        &self,
        volume: &Volume,
        path: &str,
        usage: Use<'_>,
        is_read_only: bool,
    ) -> Result<(), Status> {
        let request = message()
            .with(1, &volume.id)
            .with(4, path)
            .with(5, usage.encoded());
        let request = request
            .with_number(6, is_read_only.into())
            .with_map(8, volume.pairs());
        self.call("Node/NodePublishVolume", request).await.map(drop)
    }

    pub async fn unpublish(&self, volume: &Volume, path: &str) -> Result<(), Status> {
        self.call(
            "Node/NodeUnpublishVolume",
            message().with(1, &volume.id).with(2, path),
        )
        .await
        .map(drop)
    }

    pub async fn expand_at(&self, volume: &Volume, path: &str, bytes: i64) -> Result<(), Status> {
        self.call(
            "Node/NodeExpandVolume",
            message().with(1, &volume.id).with(2, path).with(3, size(bytes)),
        )
        .await
        .map(drop)
    }

    /// In bytes.
    pub async fn total_at(&self, volume: &Volume, path: &str) -> Result<i64, Status> {
        let usages = self
            .call(
                "Node/NodeGetVolumeStats",
                message().with(1, &volume.id).with(2, path),
            )
            .await?
            .all(1);
        Ok(usages
            .iter()
            .find(|usage| usage.number(4) == 1)
            .map_or(0, |usage| usage.number(2) as i64))
    }
}

/// Asserts that a call failed with this code and these words.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: tonic::Code, words: &str) {
    let status = outcome.expect_err(words);
    assert!(
        status.code() == code && status.message().contains(words),
        "{status} is not {code:?} with {words:?}"
    );
}
