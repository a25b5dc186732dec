//! The CSI driver's node part, on loop devices with real filesystems, and the whole driver under csi-sanity.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use capkv_lab::csi::*;
use capkv_lab::kinds::*;
use capkv_lab::process::{command, run};
use capkv_lab::sandbox::{self, STATE};
use capkv_lab::stand_in::storage::{file_of, make_devices_of};
use capkv_lab::stand_in::volumes::VOLUME_CLAIM;
use serde_json::json;
use tokio::sync::OnceCell;
use tonic::Code;

capkv_lab::tests![
    csi_sanity_passes,
    only_a_disk_that_holds_nothing_is_formatted,
    a_filesystem_is_mounted_as_asked_and_grows,
    a_mount_of_the_go_driver_is_taken_over,
];

/// xfs needs 300 MB.
const XFS: Wanted = Wanted {
    bytes: 320 * MIB,
    usage: Use::Filesystem("xfs", &[]),
    ..SMALL
};

/// A VM, and one process that is both the controller and its node part.
struct Guest {
    site: Site,
    name: &'static str,
    driver: Driver,
    devices: PathBuf,
}

impl Guest {
    async fn start(name: &'static str) -> Result<Self> {
        static STAGE: OnceCell<Stage> = OnceCell::const_new();
        let stage = STAGE.get_or_try_init(Stage::start).await?;
        let (site, devices, folder) = (
            stage.site().await?,
            make_devices_of(name)?,
            format!("{STATE}/{name}"),
        );
        site.vm(name, "c").await?;
        // The infra cluster is the tenant too. Only the driver reads this Node.
        let node = json!({ "spec": { "providerID": format!("kubevirt://{name}"), "unschedulable": true } });
        stage.plane.api.create(NODE, name, node).await?;
        // As with the kubelet's folder, mounts in this one reach both namespaces.
        fs::create_dir(&folder)?;
        run(&mut command(
            "mount",
            &format!("--bind --make-shared {folder} {folder}"),
        ))
        .await?;
        let mut program = command("unshare", "--mount --propagation=unchanged");
        program
            .arg(sandbox::repository().join("test/scripts/guest-disks.sh"))
            .arg(&devices)
            .arg(sandbox::built("capkv-csi"));
        let arguments = format!(
            "{} --node-name={name} --tenant-cluster-kubeconfig={}",
            site.controller_arguments(),
            stage.plane.kubeconfig
        );
        let driver = Driver::start(program.args(arguments.split(' '))).await?;
        Ok(Self {
            site,
            name,
            driver,
            devices,
        })
    }

    fn path(&self, name: &str) -> String {
        format!("{STATE}/{}/{name}", self.name)
    }

    fn file(&self, volume: &Volume) -> PathBuf {
        file_of(&self.site.api, VOLUME_CLAIM, &volume.id)
    }

    async fn stage(&self, volume: &Volume, usage: Use<'_>) -> Result<(), tonic::Status> {
        self.driver.csi.attach(volume, self.name, usage).await?;
        self.driver
            .csi
            .stage(volume, &self.path(&format!("staged-{}", volume.id)), usage)
            .await
    }

    /// Makes a volume and mounts it, and returns it with its path.
    async fn mount(&self, name: &str, wanted: Wanted<'_>) -> Result<(Volume, String)> {
        let (volume, path) = (self.driver.csi.create(name, wanted).await?, self.path(name));
        self.stage(&volume, wanted.usage).await?;
        self.driver
            .csi
            .publish(&volume, &path, wanted.usage, false)
            .await?;
        Ok((volume, path))
    }
}

async fn csi_sanity_passes() -> Result<()> {
    let guest = Guest::start("sanity").await?;
    for access in ["mount", "block"] {
        let arguments = format!(
            "--csi.endpoint={} --csi.mountdir={} --csi.stagingdir={} --csi.testvolumeaccesstype={access} \
             --csi.testvolumesize={} --csi.testvolumeexpandsize={} --ginkgo.no-color --ginkgo.seed=1",
            guest.driver.endpoint,
            guest.path("mount"),
            guest.path("staging"),
            32 * MIB,
            64 * MIB
        );
        let output = command(
            sandbox::folder("CSI_SANITY_BIN", ".tools/csi-sanity").join("csi-sanity"),
            &arguments,
        )
        .output()
        .await?;
        let report = String::from_utf8_lossy(&output.stdout);
        let summary = report
            .lines()
            .find(|line| line.contains(" Passed | "))
            .unwrap_or_default();
        let passed: u32 = summary
            .split(' ')
            .find_map(|word| word.parse().ok())
            .unwrap_or_default();
        ensure!(output.status.success() && passed >= 70, "{report}");
        println!("    {access}: {summary}");
    }
    guest.site.api.until_none(&[DATA_VOLUME, SNAPSHOT], "").await
}

async fn only_a_disk_that_holds_nothing_is_formatted() -> Result<()> {
    let guest = Guest::start("formats").await?;
    let csi = &guest.driver.csi;
    let write = |volume: &Volume, at: i64, bytes: &[u8]| {
        fs::File::options()
            .write(true)
            .open(guest.file(volume))?
            .write_all_at(bytes, at as u64)
    };
    // One partition of 1,000 sectors, and the table's signature.
    let table = [
        &[0, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0xe8, 3, 0, 0][..],
        &[0; 48],
        &[0x55, 0xaa],
    ]
    .concat();
    let unzeroed = Wanted {
        parameters: &[("unzeroed", "true")],
        ..SMALL
    };
    for (name, wanted, was_ext4, at, bytes, words) in [
        ("pvc-table", unzeroed, false, 446, &table[..], "partition table"),
        ("pvc-raw", SMALL, false, 40 * MIB + 1, b"x", "not empty"),
        ("pvc-damaged", SMALL, true, 0, &[0; 1 << 20], "not empty"),
    ] {
        let volume = csi.create(name, wanted).await?;
        if was_ext4 {
            run(command("mkfs.ext4", "-q").arg(guest.file(&volume))).await?;
        }
        write(&volume, at, bytes)?;
        let before = fs::read(guest.file(&volume))?;
        assert_refused(guest.stage(&volume, EXT4).await, Code::FailedPrecondition, words);
        assert!(
            csi.publish(&volume, &guest.path(name), EXT4, false)
                .await
                .is_err()
        );
        guest.stage(&volume, Use::Block).await?;
        assert!(fs::read(guest.file(&volume))? == before, "{name} was changed");
    }

    let leftovers = csi.create("pvc-leftovers", unzeroed).await?;
    write(&leftovers, MIB, b"x")?;
    guest.stage(&leftovers, EXT4).await?;

    // After a failure, what is written later is not formatted.
    let interrupted = csi.create("pvc-interrupted", SMALL).await?;
    for (kind, words) in [("xfs", "mkfs.xfs failed"), ("btrfs", "Only ext4 and xfs")] {
        let refusal = guest.stage(&interrupted, Use::Filesystem(kind, &[])).await;
        assert!(refusal.unwrap_err().message().contains(words));
    }
    csi.detach(&interrupted, guest.name).await?;
    write(&interrupted, MIB, b"x")?;
    assert_refused(
        guest.stage(&interrupted, EXT4).await,
        Code::FailedPrecondition,
        "not empty",
    );

    // What a driver leaves that is killed while it formats: its mark, and data or an unfinished xfs.
    let unfinished = csi.create("pvc-unfinished", XFS).await?;
    run(command("mkfs.xfs", "-q").arg(guest.file(&unfinished))).await?;
    write(&unfinished, 126, &[1])?;
    for (volume, usage) in [(&interrupted, EXT4), (&unfinished, XFS.usage)] {
        let staging = guest.path(&format!("staged-{}", volume.id));
        fs::create_dir_all(&staging)?;
        fs::write(format!("{staging}/.capkv-formatting"), "")?;
        guest.stage(volume, usage).await?;
    }
    csi.publish(&unfinished, &guest.path("finished"), XFS.usage, false)
        .await?;

    // A filesystem stays, whatever type is asked for.
    let path = guest.path("kept");
    csi.publish(&interrupted, &path, EXT4, false).await?;
    fs::write(format!("{path}/file"), "kept")?;
    csi.unpublish(&interrupted, &path).await?;
    guest.stage(&interrupted, XFS.usage).await?;
    csi.publish(&interrupted, &path, XFS.usage, false).await?;
    assert_eq!(fs::read_to_string(format!("{path}/file"))?, "kept");

    let nameless = Volume {
        context: Default::default(),
        ..interrupted
    };
    assert_refused(
        csi.stage(&nameless, &guest.path("nameless"), EXT4).await,
        Code::InvalidArgument,
        "no serial",
    );
    Ok(())
}

async fn a_filesystem_is_mounted_as_asked_and_grows() -> Result<()> {
    let guest = Guest::start("mounts").await?;
    let (csi, usage) = (&guest.driver.csi, Use::Filesystem("xfs", &["noatime", "noexec"]));
    let (volume, path) = guest
        .mount(
            "pvc-1",
            Wanted {
                usage,
                parameters: &[("bus", "virtio")],
                ..XFS
            },
        )
        .await?;
    let reader = guest.path("reader");
    csi.publish(&volume, &reader, usage, true).await?;
    fs::write(format!("{path}/file"), "data")?;
    assert_eq!(fs::read_to_string(format!("{reader}/file"))?, "data");
    assert_eq!(
        fs::write(format!("{reader}/file"), "").unwrap_err().kind(),
        std::io::ErrorKind::ReadOnlyFilesystem
    );
    for each in [&path, &reader] {
        let options = run(command("findmnt", "--noheadings --output=OPTIONS").arg(each)).await?;
        assert!(
            options.contains("noatime") && options.contains("noexec"),
            "{options}"
        );
    }

    let before = csi.total_at(&volume, &path).await?;
    assert_refused(
        csi.impatient().expand_at(&volume, &path, 420 * MIB).await,
        Code::FailedPrecondition,
        "ExpandDisks",
    );
    csi.expand(&volume, 420 * MIB).await?;
    csi.expand_at(&volume, &path, 420 * MIB).await?;
    let grown = csi.total_at(&volume, &path).await?;
    assert!(grown >= before + 100 * MIB, "{before} {grown}");

    // A larger clone, with its source's UUID, beside that source.
    run(command("sync", "--file-system").arg(&path)).await?;
    let (clone, copy) = guest
        .mount(
            "pvc-2",
            Wanted {
                bytes: 600 * MIB,
                clone_of: &volume.id,
                ..XFS
            },
        )
        .await?;
    assert_eq!(fs::read_to_string(format!("{copy}/file"))?, "data");
    assert!(csi.total_at(&clone, &copy).await? >= before + 280 * MIB);
    assert_refused(
        csi.publish(&clone, &path, usage, false).await,
        Code::AlreadyExists,
        "Something else",
    );

    csi.unpublish(&clone, &copy).await?;
    csi.detach(&clone, guest.name).await?;
    csi.attach_as(&clone, guest.name, usage, true).await?;
    csi.publish(&clone, &copy, usage, false).await?;
    assert!(fs::read(format!("{copy}/file")).is_ok() && fs::write(format!("{copy}/file"), "").is_err());

    let (block, device) = guest
        .mount(
            "pvc-3",
            Wanted {
                usage: Use::Block,
                ..SMALL
            },
        )
        .await?;
    let opened = fs::File::options().write(true).open(&device)?;
    opened.write_all_at(b"raw", 0).and_then(|()| opened.sync_all())?;
    assert!(fs::read(guest.file(&block))?.starts_with(b"raw"));
    assert_eq!(csi.total_at(&block, &device).await?, 64 * MIB);
    Ok(())
}

/// The Go driver mounts the disk at each Pod's path, and the kubelet will not stage it again.
async fn a_mount_of_the_go_driver_is_taken_over() -> Result<()> {
    let guest = Guest::start("takeover").await?;
    let (csi, [old, new]) = (&guest.driver.csi, ["old", "new"].map(|name| guest.path(name)));
    let (volume, device) = (csi.create("pvc-1", SMALL).await?, guest.devices.join("dev/sda"));
    csi.attach(&volume, guest.name, EXT4).await?;
    run(command("mkfs.ext4", "-q").arg(&device)).await?;
    fs::create_dir(&old)?;
    run(command("mount", "").arg(&device).arg(&old)).await?;
    fs::write(format!("{old}/file"), "data")?;

    for path in [&old, &new] {
        csi.publish(&volume, path, EXT4, false).await?;
        assert!(csi.total_at(&volume, path).await? > 50 * MIB);
    }
    csi.unpublish(&volume, &old).await?;
    assert!(!fs::exists(&old)?);
    assert_eq!(fs::read_to_string(format!("{new}/file"))?, "data");

    // Nothing stays mounted that the Go driver would not unmount, and no folder's contents are ever removed.
    csi.unpublish(&volume, &new).await?;
    assert!(!fs::read_to_string("/proc/self/mountinfo")?.contains(&guest.path("")));
    fs::create_dir(&old)?;
    fs::write(format!("{old}/stray"), "")?;
    assert_refused(csi.unpublish(&volume, &old).await, Code::Internal, "not empty");
    Ok(())
}
