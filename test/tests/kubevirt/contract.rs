//! The contract tests, against the real KubeVirt.

use anyhow::{Result, ensure};
use capkv_lab::api::{Api, name};
use capkv_lab::contract::{self, Command, Ending, Subject};
use capkv_lab::kinds::{VM, VMI};
use capkv_lab::kubevirt::HOSTS;
use capkv_lab::launcher;
use capkv_lab::plane::Plane;
use capkv_lab::process::{feed, run};
use capkv_lab::suite::Test;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

pub fn tests() -> Vec<Test> {
    contract::tests::<Real>()
}

struct Real;

impl Real {
    /// A kubectl command for the VMI's launcher Pod.
    async fn at_launcher(api: &Api, vmi: &Value, verb: &str, rest: &str) -> Result<tokio::process::Command> {
        let pod = launcher::pod(api, vmi).await?;
        Ok(Self::plane().await?.kubectl(&format!(
            "{verb} --namespace={} {} {rest}",
            api.namespace,
            name(&pod)
        )))
    }
}

impl Subject for Real {
    const HOST: &str = HOSTS[1];

    async fn plane() -> Result<&'static Plane> {
        Ok(&crate::lab().await?.plane)
    }

    async fn until_booted(api: &Api, vmi: &Value) -> Result<()> {
        eventually(|| async {
            let console =
                run(&mut Self::at_launcher(api, vmi, "logs", "--container=guest-console-log").await?).await?;
            ensure!(
                console.contains("idle guest booted"),
                "the console shows {console:?}"
            );
            Ok(())
        })
        .await
    }

    async fn end_guest(api: &Api, vmi: &Value, ending: Ending) -> Result<()> {
        let domain = format!("{}_{}", api.namespace, name(vmi));
        let script = match ending {
            Ending::PowerOff => format!("virsh shutdown {domain}"),
            Ending::Crash => format!("kill -KILL $(cat /run/libvirt/qemu/run/{domain}.pid)"),
        };
        run(
            Self::at_launcher(api, vmi, "exec", "--container=compute -- sh -c")
                .await?
                .arg(script),
        )
        .await
        .map(drop)
    }

    async fn virtctl(api: &Api, vm: &str, command: Command) -> Result<()> {
        let (kind, subresource) = match command {
            Command::Start => (VM, "start"),
            Command::Stop => (VM, "stop"),
            Command::Restart => (VM, "restart"),
            Command::Pause => (VMI, "pause"),
            Command::Unpause => (VMI, "unpause"),
            Command::CancelEvacuation => (VMI, "evacuate/cancel"),
        };
        let host = api.find(VMI, vm).await?.unwrap_or_default()["status"]["nodeName"].take();
        let options = match command {
            Command::CancelEvacuation => json!({ "evacuationNodeName": host }),
            _ => json!({}),
        };
        let (namespace, plural) = (&api.namespace, kind.plural());
        let path =
            format!("/apis/subresources.kubevirt.io/v1/namespaces/{namespace}/{plural}/{vm}/{subresource}");
        let mut request = Self::plane()
            .await?
            .kubectl(&format!("replace --raw {path} -f -"));
        feed(&mut request, &options.to_string()).await.map(drop)
    }
}
