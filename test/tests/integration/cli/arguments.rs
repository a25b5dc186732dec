//! The habits that the command shares with kubectl.

use anyhow::Result;
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::process::command;
use capkv_lab::{sandbox, tests};
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::fixtures::*;

tests![
    the_cluster_and_namespace_are_found_as_kubectl_finds_them,
    it_completes_plugs_in_and_takes_a_closed_pipe
];

async fn the_cluster_and_namespace_are_found_as_kubectl_finds_them() -> Result<()> {
    let (plane, api) = (management().await?, namespace().await?);
    cluster(&api, json!({})).await?;
    let first = sandbox::write(
        &unique("kubeconfig"),
        plane.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )?;
    let context =
        json!({ "name": "team", "context": { "cluster": "lab", "user": "lab", "namespace": api.namespace } });
    let second = sandbox::write(
        &unique("kubeconfig"),
        json!({ "contexts": [context] }).to_string(),
    )?;
    let broken = sandbox::write(&unique("kubeconfig"), "users: [token: hush")?;
    let dead = sandbox::write(
        &unique("kubeconfig"),
        plane.kubeconfig_text("x", "default", Some("127.0.0.1:1")),
    )?;
    let with = |arguments: &str| {
        let mut capkv = bare(&format!("{PATIENT} {arguments}"));
        capkv.env("KUBECONFIG", format!("{first}:/missing:{second}"));
        capkv
    };
    for (arguments, code, words) in [
        (
            "status c --context team".into(),
            0,
            format!("Cluster {}/c", api.namespace),
        ),
        ("status c".into(), 1, "Cluster default/c does not exist".into()),
        (
            format!("status d -n {}", api.namespace),
            1,
            "the namespace has c".into(),
        ),
        (
            "status c --context nowhere".into(),
            1,
            "no context \"nowhere\"".into(),
        ),
        (
            "status c --kubeconfig /missing".into(),
            1,
            "kubeconfig /missing".into(),
        ),
        (
            format!("doctor --kubeconfig {broken}"),
            1,
            "not a valid kubeconfig".into(),
        ),
        (
            format!("doctor --kubeconfig {dead}"),
            1,
            "cannot reach the API server".into(),
        ),
        (
            "apply credentials --context team".into(),
            2,
            "-n is required".into(),
        ),
        (
            "status --context team".into(),
            0,
            format!("\n{}  ", api.namespace),
        ),
        ("status".into(), 0, "Namespace default has no cluster".into()),
        ("status --watch".into(), 2, "<CLUSTER>".into()),
    ] {
        let ran = Ran::of(&mut with(&arguments)).await?;
        ran.assert(code, &words);
        assert!(!ran.out.contains('\x1b') && !ran.err.contains("hush"), "{ran:?}");
    }
    Ran::of(&mut bare("doctor"))
        .await?
        .assert(1, "found no kubeconfig");

    let yaml: Value =
        serde_saphyr::from_str(&Ran::of(&mut with("status c --context team -o yaml")).await?.out)?;
    assert_eq!(
        (&yaml["ready"], &yaml["cluster"]["kind"]),
        (&json!(false), &json!("Cluster"))
    );
    let mut forced = with("status c --context team");
    assert!(
        Ran::of(forced.env("CLICOLOR_FORCE", "1"))
            .await?
            .out
            .contains('\x1b')
    );
    assert!(!Ran::of(forced.env("NO_COLOR", "1")).await?.out.contains('\x1b'));
    Ok(())
}

async fn it_completes_plugs_in_and_takes_a_closed_pipe() -> Result<()> {
    for shell in ["bash", "fish", "zsh"] {
        Ran::of(&mut bare(&format!("completion {shell}")))
            .await?
            .assert(0, "output-kubeconfig");
    }

    let folder = format!("{}/{}", sandbox::STATE, unique("plugins"));
    std::fs::create_dir(&folder)?;
    std::os::unix::fs::symlink(sandbox::built("capkv"), format!("{folder}/kubectl-capkv"))?;
    let mut kubectl = command("kubectl", "capkv status --help");
    kubectl
        .env("PATH", format!("{folder}:{}", std::env::var("PATH")?))
        .env("HOME", sandbox::STATE);
    Ran::of(&mut kubectl).await?.assert(0, "kubectl capkv status");

    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let child = bare("completion bash")
        .stdout(writer)
        .stderr(std::process::Stdio::piped())
        .spawn()?;
    let output = child.wait_with_output().await?;
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
    Ok(())
}
