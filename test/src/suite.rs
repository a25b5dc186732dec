//! Runs async tests inside the sandbox, with the usual test command line.

use std::sync::Arc;

use anyhow::Result;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use tokio::sync::Semaphore;

use crate::sandbox;

pub struct Test {
    pub name: &'static str,
    pub body: fn() -> LocalBoxFuture<'static, Result<()>>,
    /// What the test needs and this run lacks. It is then listed as ignored, with this text.
    pub lacks: Option<&'static str>,
}

/// Defines `tests()`, which lists the named functions. Each may be followed by `needs` and an expression
/// for [`Test::lacks`].
#[macro_export]
macro_rules! tests {
    ($($function:ident $(needs $lacks:expr)?),+ $(,)?) => {
        pub fn tests() -> Vec<$crate::suite::Test> {
            vec![$($crate::suite::Test {
                name: concat!(module_path!(), "::", stringify!($function)),
                body: || Box::pin($function()),
                lacks: None$(.or($lacks))?,
            }),+]
        }
    };
}

/// For tests that read other projects' files.
pub fn upstream() -> Option<&'static str> {
    crate::plane::upstream()
        .is_none()
        .then_some("needs CAPKV_UPSTREAM")
}

/// Tests whose names begin so keep a core busy. The others mostly wait.
const BUSY_TESTS: &str = "runtime::";

/// `threads` is how many tests run at once, unless the command line says. By default that is one more than there
/// are cores, but only one busy test for each core.
pub fn run(threads: Option<usize>, modules: impl IntoIterator<Item = Vec<Test>>) -> ! {
    let mut arguments = Arguments::from_args();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads = arguments.test_threads.or(threads).or(Some(cores + 1));
    let free_cores = Arc::new(Semaphore::new(cores));
    let runtime = sandbox::enter(false);
    let trials = modules.into_iter().flatten().map(|test| {
        let runtime = runtime.handle().clone();
        let name = test.name.split_once("::").map_or(test.name, |(_, name)| name);
        let free_cores = free_cores.clone();
        Trial::test(name, move || {
            let _core = name
                .starts_with(BUSY_TESTS)
                .then(|| runtime.block_on(free_cores.acquire()));
            runtime
                .block_on((test.body)())
                .map_err(|error| format!("{error:#}").into())
        })
        .with_ignored_flag(test.lacks.is_some())
        .with_kind(test.lacks.unwrap_or_default())
    });
    sandbox::exit(!libtest_mimic::run(&arguments, trials.collect()).has_failed())
}
