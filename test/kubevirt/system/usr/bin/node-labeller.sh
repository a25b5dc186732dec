#!/usr/bin/env bash
# KubeVirt's script makes /dev/kvm where it is missing. A host has that device only if the user asked for KVM.
[[ -e /dev/kvm ]] || export HYPERVISOR_DEVICE=no-such-device PREFERRED_VIRTTYPE=qemu
exec /usr/libexec/node-labeller.sh
