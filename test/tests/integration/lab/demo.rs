//! The demo, each time in a lab of its own.

use anyhow::{Context, Result, ensure};
use capkv_lab::plane::upstream;
use capkv_lab::process::{Daemon, Signal, command, run};
use capkv_lab::wait::eventually;
use capkv_lab::{sandbox, suite};
use tokio::process::Command;

use crate::support::fixtures::{unique, until_logged};

capkv_lab::tests![
    our_flavor_answers_a_request,
    the_go_projects_flavor_answers_a_request needs suite::upstream(),
    a_failed_step_fails_the_demo,
    an_interrupt_leaves_no_process,
];

fn demo(manifest: Option<String>) -> Result<Command> {
    // A shell's background job ignores interrupts, and passes that on.
    let mut demo = command("env", "--default-signal=INT");
    demo.arg(sandbox::built("capkv-lab")).arg("demo");
    if let Some(text) = manifest {
        // The demo's lab does not see this one's files.
        let path = format!("{}/{}", env!("CARGO_TARGET_TMPDIR"), unique("manifest"));
        std::fs::write(&path, text)?;
        demo.args(["--manifest", &path]);
    }
    Ok(demo)
}

async fn passes(manifest: Option<String>) -> Result<()> {
    let said = run(&mut demo(manifest)?).await?;
    assert!(
        said.contains("Hello from Pod web-") && said.contains("No machine, VM, Secret"),
        "{said}"
    );
    Ok(())
}

async fn our_flavor_answers_a_request() -> Result<()> {
    passes(None).await
}

async fn the_go_projects_flavor_answers_a_request() -> Result<()> {
    let file = upstream()
        .context("no upstream")?
        .join("go-provider/templates/cluster-template-lb-kccm.yaml");
    passes(Some(
        std::fs::read_to_string(file)?.replace("checkStrategy: ssh", "checkStrategy: none"),
    ))
    .await
}

async fn a_failed_step_fails_the_demo() -> Result<()> {
    let ours =
        std::fs::read_to_string(sandbox::repository().join("templates/cluster-template-lb-kccm.yaml"))?;
    let failure = run(&mut demo(Some(
        ours.replace("checkStrategy:", "checkStrategie:"),
    ))?)
    .await
    .unwrap_err();
    assert!(failure.to_string().contains("checkStrategie"), "{failure}");
    Ok(())
}

async fn an_interrupt_leaves_no_process() -> Result<()> {
    let mark = unique("interrupted");
    let mut demo = Daemon::start(&mark, demo(None)?.env("MARK", &mark))?;
    let marked = || {
        let environments = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let environments =
            environments.filter_map(|process| std::fs::read(process.path().join("environ")).ok());
        environments
            .filter(|environment| String::from_utf8_lossy(environment).contains(&format!("MARK={mark}\0")))
            .count()
    };
    until_logged(&demo, "Apply ").await?;
    assert!(marked() > 5);
    demo.signal(Signal::INT)?;
    assert!(!demo.ended_soon().await?.success());
    eventually(|| async {
        ensure!(marked() == 0, "processes are left");
        Ok(())
    })
    .await
}
