//! A VM's size, and how far KubeVirt can raise it while the VM runs. No I/O.

use capkv_api::kubevirt::{Architecture, Condition, Cpu, Memory, VirtualMachineInstance};
use capkv_api::machine::{KubevirtMachineSpec, ResizeLimits, ResizeObstacle};
use capkv_api::quantity::Amount;
use serde_json::Value;

use super::facts::MachineFacts;
use super::member::is_member;

/// A machine's condition, which is there while Cluster API updates it in place.
pub const RESIZED: &str = "Resized";
/// Where a KubevirtMachine's spec has the VM's CPUs and memory.
pub const DOMAIN: &str = "/virtualMachineTemplate/spec/template/spec/domain";
const MIB: u64 = 1 << 20;

/// What is not stated is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub sockets: u32,
    /// In bytes.
    pub memory: u64,
}

impl Size {
    pub fn of(cpu: Cpu, memory: Memory) -> Self {
        Self {
            sockets: cpu.sockets,
            memory: memory.guest.0,
        }
    }

    pub fn stated_in(domain: &Value) -> Self {
        Self {
            sockets: Amount::of(&domain["cpu"]["sockets"])
                .0
                .try_into()
                .unwrap_or(u32::MAX),
            memory: Amount::of(&domain["memory"]["guest"]).0,
        }
    }

    /// What the guest has now.
    pub fn of_guest(vmi: &VirtualMachineInstance) -> Self {
        vmi.status.as_ref().map_or_else(Self::default, |status| Self {
            sockets: status.current_cpu_topology.sockets,
            memory: status.memory.guest_current.0,
        })
    }

    /// Takes from `other` what this does not state.
    pub fn or(self, other: Self) -> Self {
        Self {
            sockets: if self.sockets == 0 {
                other.sockets
            } else {
                self.sockets
            },
            memory: if self.memory == 0 {
                other.memory
            } else {
                self.memory
            },
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.sockets >= other.sockets && self.memory >= other.memory
    }
}

pub fn domain_of(spec: &KubevirtMachineSpec) -> Value {
    Value::Object(spec.vm_spec())["template"]["spec"]["domain"].clone()
}

/// `None` while the VM does not run.
pub fn limits(seen: &MachineFacts) -> Option<ResizeLimits> {
    let (vm, guest) = seen.our_vm().zip(seen.guest())?;
    let vmi = seen.our_vmi().filter(|vmi| vmi.is_running())?;
    let obstacle = if !guest.can_migrate {
        ResizeObstacle::NotMigratable
    } else if is_member(seen) && !guest.keeps_address_on_migration {
        ResizeObstacle::AddressWouldChange
    } else if vm.condition("RestartRequired").is_some_and(Condition::is_true) {
        ResizeObstacle::RestartRequired
    } else {
        let above_zero = |ceiling: u64| i64::try_from(ceiling).ok().filter(|ceiling| *ceiling > 0);
        let domain = &vmi.spec.domain;
        return Some(ResizeLimits {
            sockets: above_zero(domain.cpu.max_sockets.into())
                .filter(|_| vmi.spec.architecture != Architecture::Arm64),
            memory: above_zero(domain.memory.max_guest.0),
            obstacle: None,
        });
    };
    Some(ResizeLimits {
        obstacle: Some(obstacle),
        ..ResizeLimits::default()
    })
}

/// Whether a VM can grow from `current` to the size in the domain `wanted`. The error says why not.
pub fn check(current: Size, wanted: &Value, limits: Option<ResizeLimits>) -> Result<(), String> {
    let size = Size::stated_in(wanted).or(current);
    if !size.covers(current) {
        return Err("a running VM cannot shrink".into());
    }
    let limits = limits.ok_or("the VM does not run")?;
    if let Some(obstacle) = limits.obstacle {
        return Err(explain(obstacle).into());
    }
    if size.sockets > current.sockets {
        let ceiling = limits.sockets.filter(|_| current.sockets > 0);
        let ceiling = ceiling.ok_or("the VM was not started in a way that lets it take more sockets")?;
        if i64::from(size.sockets) > ceiling {
            return Err(format!(
                "the VM can take no more than {ceiling} sockets until it is restarted"
            ));
        }
    }
    if size.memory > current.memory {
        let ceiling = limits.memory.filter(|_| current.memory > 0);
        let ceiling = ceiling.ok_or("the VM was not started in a way that lets it take more memory")?;
        check_memory(size.memory, ceiling.unsigned_abs(), wanted)?;
    }
    Ok(())
}

fn check_memory(memory: u64, ceiling: u64, domain: &Value) -> Result<(), String> {
    let step = if domain["memory"]["hugepages"]["pageSize"] == "1Gi" {
        1024
    } else {
        2
    };
    let Amount(limit) = Amount::of(&domain["resources"]["limits"]["memory"]);
    if memory > ceiling {
        Err(format!(
            "the VM can take no more than {}Mi of memory until it is restarted",
            ceiling / MIB
        ))
    } else if !memory.is_multiple_of(step * MIB) {
        Err(format!("memory can be added only in steps of {step}Mi"))
    } else if limit > 0 && memory > limit {
        Err("the memory would exceed the template's resources.limits".into())
    } else {
        Ok(())
    }
}

fn explain(obstacle: ResizeObstacle) -> &'static str {
    match obstacle {
        ResizeObstacle::NotMigratable => {
            "the VM cannot migrate, and only a migration makes room for it to grow"
        }
        ResizeObstacle::AddressWouldChange => "a migration would change the address of this etcd member",
        ResizeObstacle::RestartRequired => "KubeVirt applies no change to the VM until it is restarted",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_growth_within_the_ceilings_is_possible() {
        let current = Size {
            sockets: 2,
            memory: 2048 * MIB,
        };
        let roomy = ResizeLimits {
            sockets: Some(8),
            memory: Some(8 << 30),
            obstacle: None,
        };
        let stuck = ResizeLimits {
            obstacle: Some(ResizeObstacle::AddressWouldChange),
            ..roomy
        };
        let sized = |sockets: u32, memory: Value| json!({ "cpu": { "sockets": sockets }, "memory": { "guest": memory } });
        let mut limited = sized(2, json!("4Gi"));
        limited["resources"] = json!({ "limits": { "memory": "3Gi" } });
        for (wanted, limits, words) in [
            (sized(8, json!("8Gi")), Some(roomy), ""),
            (sized(2, json!(4_294_967_296_u64)), Some(roomy), ""),
            (
                sized(3, json!("2048Mi")),
                Some(ResizeLimits {
                    memory: None,
                    ..roomy
                }),
                "",
            ),
            (sized(9, json!("2Gi")), Some(roomy), "no more than 8 sockets"),
            (sized(2, json!("9Gi")), Some(roomy), "no more than 8192Mi"),
            (sized(2, json!("3G")), Some(roomy), "steps of 2Mi"),
            (sized(4, json!("1Gi")), Some(roomy), "cannot shrink"),
            (sized(1, json!("4Gi")), Some(roomy), "cannot shrink"),
            (
                sized(3, json!("2Gi")),
                Some(ResizeLimits::default()),
                "more sockets",
            ),
            (
                sized(2, json!("3Gi")),
                Some(ResizeLimits::default()),
                "more memory",
            ),
            (sized(3, json!("2Gi")), Some(stuck), "etcd member"),
            (sized(3, json!("2Gi")), None, "does not run"),
            (limited, Some(roomy), "resources.limits"),
        ] {
            let cause = check(current, &wanted, limits).err().unwrap_or_default();
            assert!(
                cause.contains(words) && cause.is_empty() == words.is_empty(),
                "{wanted}: {cause}"
            );
        }
    }
}
