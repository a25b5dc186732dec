//! In place of a guest that cloud-init has set up: the real sshd, with the account of some user data.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::api::{Api, decode, is_ready, items, text};
use crate::kinds::{SECRET, VMI};
use crate::network::Host;
use crate::process::Daemon;
use crate::sandbox::{self, STATE};

pub struct SshGuest {
    folder: String,
    sshd: Daemon,
    _host: Host,
}

impl SshGuest {
    /// Answers at the VMI's address, with the account in its user data.
    pub async fn boot(infra: &Api, vm: &str) -> Result<Self> {
        Self::boot_with(infra, vm, |user_data| user_data).await
    }

    /// Like [`Self::boot`], from user data that `change` has altered.
    pub async fn boot_with(infra: &Api, vm: &str, change: impl Fn(String) -> String) -> Result<Self> {
        let vmi = infra.until(VMI, vm, is_ready).await?;
        let volume = items(&vmi["spec"]["volumes"]).last().context("no volume")?;
        let secret = infra
            .get(SECRET, text(&volume["cloudInitConfigDrive"]["secretRef"]["name"]))
            .await?;
        let config: Value =
            serde_saphyr::from_str(&change(String::from_utf8(decode(&secret["data"]["userdata"])?)?))?;
        let account = items(&config["users"])
            .iter()
            .find(|user| user["name"] == "capk")
            .context("no account")?;

        let address = text(&vmi["status"]["interfaces"][0]["ipAddress"]);
        let folder = format!("guests/{address}");
        let entry = format!(
            "root:x:0:0::/:/bin/sh\ncapk:x:1000:1000:{}:/:/bin/sh\n",
            text(&account["gecos"])
        );
        sandbox::write(&format!("{folder}/passwd"), entry)?;
        sandbox::write(
            &format!("{folder}/authorized_keys"),
            text(&account["ssh_authorized_keys"][0]),
        )?;
        let host = Host::attach(address.parse()?).await?;
        let mut sshd = host.command("unshare", "--mount");
        sshd.arg(sandbox::repository().join("test/scripts/sshd.sh"))
            .arg(format!("{STATE}/{folder}"));
        Ok(Self {
            sshd: Daemon::start(&format!("sshd-{address}"), &mut sshd)?,
            _host: host,
            folder,
        })
    }

    /// How many have begun.
    pub fn logins(&self) -> usize {
        self.sshd.log().matches("Accepted publickey").count()
    }

    pub fn finish_bootstrap(&self) -> Result<()> {
        sandbox::write(
            &format!("{}/run/bootstrap-success.complete", self.folder),
            "success\n",
        )
        .map(drop)
    }
}
