//! When each alert fires, by promtool on made-up series.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use capkv_lab::api::{items, text};
use capkv_lab::process::command;
use capkv_lab::{prometheus, sandbox};
use serde_json::{Value, json};

use crate::support::command::Ran;

capkv_lab::tests![each_alert_fires_in_time_and_none_for_passing_trouble];

const FIRING: &str = r#"count by (alertname, cluster_namespace, cluster_name) (ALERTS{alertstate="firing"})"#;
/// In a series, `@` stands for these labels.
const CLUSTER: &str = r#"cluster_namespace="team",cluster_name="c""#;
const NAMED: bool = true;

/// A series, and its value in each minute as promtool writes that.
type Series = (&'static str, &'static str);

const LEADER: Series = (
    r#"capkv_leases{job="capk-provider-metrics",state="held"}"#,
    "1x120",
);
const CCM_RUNS: Series = ("capkv_cluster_ccm_available{@}", "1x120");
const CCM_WAITS: Series = (r#"capkv_leases{@,instance="b",state="awaited"}"#, "1x120");
const HEALTHY: &[Series] = &[
    CCM_RUNS,
    CCM_WAITS,
    (r#"capkv_leases{@,instance="a",state="held"}"#, "1x120"),
    (r#"capkv_leases{@,instance="b",state="held"}"#, "0x120"),
    (r#"capkv_cluster_machines{@,state="ready"}"#, "3x120"),
    (
        r#"capkv_machines{state="failing",reason="Unschedulable"}"#,
        "0x120",
    ),
    (r#"capkv_mirrors{@,state="pending"}"#, "0x120"),
    (r#"capkv_mirrors{@,state="ready"}"#, "2x120"),
    (r#"capkv_clusters{cluster="tenant",state="unreachable"}"#, "0x120"),
    (
        r#"capkv_reconciles_total{kind="Service",result="ok"}"#,
        "0+60x120",
    ),
    (
        r#"capkv_reconciles_total{kind="Service",result="error"}"#,
        "7x120",
    ),
];
const PASSING: &[Series] = &[
    // In a roll some machine is always not ready, but none for long.
    (
        r#"capkv_cluster_problem_start_time_seconds{@,problem="MachineNotReady"}"#,
        "0+60x120",
    ),
    (
        r#"capkv_cluster_problem_start_time_seconds{@,problem="ClusterNotReady"}"#,
        "0x10 stale",
    ),
    ("capkv_cluster_ccm_available{@}", "0x5 1x115"),
    ("capkv_cluster_pending_services{@}", "1x5 stale"),
];

/// The alert, whether it names the cluster, the minutes after which it fires, and its cause.
const CASES: [(&str, bool, u32, &[Series]); 14] = [
    (
        "CapkvCCMDown",
        NAMED,
        10,
        &[("capkv_cluster_ccm_available{@}", "0x120")],
    ),
    ("CapkvCCMDown", NAMED, 10, &[CCM_RUNS, CCM_WAITS]),
    (
        "CapkvClusterNotReady",
        NAMED,
        15,
        &[(
            r#"capkv_cluster_problem_start_time_seconds{@,problem="ClusterNotReady"}"#,
            "0x120",
        )],
    ),
    (
        "CapkvMachineNotReady",
        NAMED,
        30,
        &[(
            r#"capkv_cluster_problem_start_time_seconds{@,problem="MachineNotReady"}"#,
            "0x120",
        )],
    ),
    (
        "CapkvNodeNotJoined",
        NAMED,
        30,
        &[(
            r#"capkv_cluster_problem_start_time_seconds{@,problem="NodeNotJoined"}"#,
            "0x120",
        )],
    ),
    (
        "CapkvQuorumOnOneHost",
        NAMED,
        30,
        &[(
            r#"capkv_cluster_problem_start_time_seconds{@,problem="QuorumOnOneHost"}"#,
            "0x120",
        )],
    ),
    // Another provider takes over meanwhile.
    (
        "CapkvHostDrainBlocked",
        NAMED,
        30,
        &[
            (
                r#"capkv_cluster_problem_start_time_seconds{@,instance="a",problem="HostDrainWaiting"}"#,
                "0x20 stale",
            ),
            (
                r#"capkv_cluster_problem_start_time_seconds{@,instance="b",problem="HostDrainWaiting"}"#,
                "_x25 0x95",
            ),
        ],
    ),
    (
        "CapkvClusterUnreachable",
        NAMED,
        15,
        &[(
            r#"capkv_cluster_problem_start_time_seconds{@,problem="Unreachable"}"#,
            "0x120",
        )],
    ),
    (
        "CapkvClusterUnreachable",
        !NAMED,
        15,
        &[(
            r#"capkv_clusters{cluster="management",state="unreachable"}"#,
            "1x120",
        )],
    ),
    (
        "CapkvMachinesFailing",
        !NAMED,
        15,
        &[(
            r#"capkv_machines{state="failing",reason="Unschedulable"}"#,
            "1x120",
        )],
    ),
    (
        "CapkvMirrorsPending",
        NAMED,
        15,
        &[(r#"capkv_mirrors{@,job="capk-ccm",state="pending"}"#, "1x120")],
    ),
    (
        "CapkvMirrorsPending",
        NAMED,
        15,
        &[
            (
                r#"capkv_cluster_pending_services{@,job="capk-fleet-metrics"}"#,
                "1x120",
            ),
            (
                r#"capkv_mirrors{job="capk-fleet-metrics",state="pending"}"#,
                "1x120",
            ),
        ],
    ),
    (
        "CapkvMirrorsPending",
        !NAMED,
        15,
        &[(r#"capkv_mirrors{job="other",state="pending"}"#, "1x120")],
    ),
    (
        "CapkvReconcilesFailing",
        NAMED,
        31,
        &[(
            r#"capkv_reconciles_total{@,kind="Service",result="error"}"#,
            "0+60x120",
        )],
    ),
];

/// One of promtool's tests. At each of these minutes, exactly the given alert must fire, or none.
fn test(series: &[Series], expected: &[(u32, Option<(&str, bool)>)]) -> Value {
    let input =
        |(series, values): &Series| json!({ "series": series.replace('@', CLUSTER), "values": values });
    let sample = |(alert, is_named): (&str, bool)| {
        let cluster = if is_named { CLUSTER } else { "" };
        json!({ "labels": format!(r#"{{alertname="{alert}",{cluster}}}"#), "value": 1 })
    };
    let check = |(minute, alert): &(u32, Option<_>)| json!({ "expr": FIRING, "eval_time": format!("{minute}m"), "exp_samples": Vec::from_iter(alert.map(sample)) });
    json!({
        "interval": "1m",
        "input_series": Vec::from_iter(series.iter().map(input)),
        "promql_expr_test": Vec::from_iter(expected.iter().map(check)),
    })
}

async fn each_alert_fires_in_time_and_none_for_passing_trouble() -> Result<()> {
    const NO_LEADER: &str = "CapkvProviderHasNoLeader";
    let led = |series: &[Series]| [series, &[LEADER]].concat();
    let never = [5, 11, 16, 31, 120].map(|minute| (minute, None));
    let mut tests = vec![
        test(&led(HEALTHY), &never),
        test(&led(PASSING), &never),
        // Before its tenant has started, a CCM can only wait.
        test(&led(&[CCM_WAITS]), &never),
        test(
            &[(LEADER.0, "0x120")],
            &[(4, None), (6, Some((NO_LEADER, !NAMED)))],
        ),
    ];
    tests.extend(CASES.map(|(alert, is_named, minutes, series)| {
        test(
            &led(series),
            &[(minutes - 1, None), (minutes + 1, Some((alert, is_named)))],
        )
    }));

    let rules = prometheus::rules()?;
    let all = items(&rules["groups"])
        .iter()
        .flat_map(|group| items(&group["rules"]));
    assert_eq!(
        BTreeSet::from_iter(all.map(|rule| text(&rule["alert"]))),
        CASES.iter().map(|case| case.0).chain([NO_LEADER]).collect()
    );
    let rules = sandbox::write("promtool/rules.json", rules.to_string())?;
    let file = json!({ "rule_files": [rules], "evaluation_interval": "1m", "tests": tests });
    let file = sandbox::write("promtool/tests.json", file.to_string())?;
    for arguments in [format!("check rules {rules}"), format!("test rules {file}")] {
        let ran = Ran::of(command("promtool", &arguments).env("TMPDIR", sandbox::STATE)).await?;
        ensure!(ran.code == Some(0), "{}{}", ran.out, ran.err);
    }
    Ok(())
}
