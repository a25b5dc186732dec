use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::*;

// The clock is paused in these tests: time passes only once everything else is idle.
const LONG: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn a_key_added_during_its_pass_runs_once_more_afterwards() {
    let (queue, log) = (Queue::new("test"), Mutex::new(Vec::new()));
    let trigger = queue.trigger();
    trigger.add(Key::new("", "a"));
    let reconcile = async |key: Key, _| {
        if log.lock().is_empty() {
            trigger.add(key.clone());
            trigger.add(key);
        }
        log.lock().push("start");
        sleep(Duration::from_secs(1)).await;
        log.lock().push("end");
        Ok(Next::OnChange)
    };
    timeout(LONG, queue.run(4, reconcile)).await.unwrap_err();
    assert_eq!(*log.lock(), ["start", "end", "start", "end"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_never_takes_effect_does_not_spin() {
    let (queue, attempts) = (Queue::new("test"), Mutex::new(0));
    queue.trigger().add(Key::new("", "a"));
    let reconcile = async |_, _| {
        *attempts.lock() += 1;
        assert!(*attempts.lock() < 40);
        Ok(Next::Now)
    };
    timeout(LONG, queue.run(1, reconcile)).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_key_with_a_change_of_its_own_leaves_a_bulk_job_and_runs_once() {
    let (queue, log) = (Queue::new("test"), Mutex::new(Vec::new()));
    let trigger = queue.trigger();
    let add_all = || (0..100).for_each(|index| trigger.add(Key::new("", &index.to_string())));
    let reconcile = async |key: Key, _| {
        log.lock().push(key.name);
        Ok(Next::OnChange)
    };
    let changes = async {
        add_all();
        sleep(2 * IDLE_AFTER).await;
        log.lock().clear();
        add_all();
        trigger.add(Key::new("", "50"));
    };
    tokio::join!(timeout(LONG, queue.run(1, reconcile)), changes)
        .0
        .unwrap_err();
    let log = log.lock();
    assert_eq!((log[1].as_str(), log.len()), ("50", 100));
}

/// The keys' names are their owners' followed by a number. The passes of `stuck` owners never end.
#[tokio::test(start_paused = true)]
async fn no_cluster_or_namespace_whose_passes_hang_holds_up_another() {
    for (stuck_owners, healthy_namespace) in [(1, "a"), (1, "b"), (100, "b")] {
        let (queue, most, done) = (Queue::new("test"), Mutex::new(0), Mutex::new(Vec::new()));
        let trigger = queue.trigger();
        for index in 0..400 {
            trigger.add(Key::new("a", &format!("stuck{} {index}", index % stuck_owners)));
        }
        let owner_of = |key: &Key| Key::new(&key.namespace, key.name.split(' ').next().unwrap());
        let start = Instant::now();
        let reconcile = async |key: Key, _| {
            if key.name.starts_with("stuck") {
                *most.lock() += usize::from(key.name.starts_with("stuck0 "));
                std::future::pending::<()>().await;
            }
            sleep(Duration::from_millis(10)).await;
            done.lock().push(start.elapsed().as_millis());
            Ok(Next::OnChange)
        };
        let add_healthy = async {
            sleep(Duration::from_millis(100)).await;
            trigger.add(Key::new(healthy_namespace, "healthy 0"));
        };
        tokio::join!(
            timeout(LONG, queue.run_for_owners(3, owner_of, reconcile)),
            add_healthy
        )
        .0
        .unwrap_err();
        assert!(
            *done.lock() == [110] && *most.lock() <= 3,
            "{stuck_owners} {healthy_namespace}: {done:?}"
        );
    }
}

#[test]
fn no_retry_waits_longer_than_the_limit() {
    let mut delays = Delays::default();
    assert!((0..100).all(|_| delays.next(Next::Retry) <= MAX_RETRY));
}

#[tokio::test(start_paused = true)]
async fn retries_slow_down_and_a_stuck_key_delays_no_other() {
    let (queue, attempts) = (Queue::new("test"), Mutex::new(0));
    ["stuck", "failing"]
        .into_iter()
        .for_each(|name| queue.trigger().add(Key::new("", name)));
    let reconcile = async |key: Key, _| {
        if key.name == "stuck" {
            std::future::pending::<()>().await;
        }
        *attempts.lock() += 1;
        Ok(Next::Retry)
    };
    timeout(LONG, queue.run(2, reconcile)).await.unwrap_err();
    assert!((12..=16).contains(&*attempts.lock()), "{}", attempts.lock());
}
