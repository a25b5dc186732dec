//! Hands a check to libFuzzer, which keeps the inputs that reach new code and changes those further.
//! `hack/fuzz.sh` makes the build that this needs.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

#[cfg(fuzzing)]
use libfuzzer_sys as _;

type Check = dyn Fn(&[u8]) -> bool;
type Callback = extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *mut c_char, callback: Callback) -> c_int;
}

thread_local! {
    static CHECK: Cell<Option<*const Check>> = const { Cell::new(None) };
}

/// Ends the process: with a failure as soon as `check` panics, takes 10 seconds or uses 2 GiB.
pub fn run(samples: &[&str], check: impl Fn(&[u8]) -> bool) {
    let variable = |name| std::env::var(name).expect("run this by hack/fuzz.sh");
    let test = std::thread::current()
        .name()
        .unwrap_or_default()
        .replace("::", "-");
    let folder = PathBuf::from(variable("CAPKV_FUZZ_FOLDER")).join(test);
    std::fs::create_dir_all(&folder).expect("a folder for the inputs");
    for (index, sample) in samples.iter().enumerate() {
        std::fs::write(folder.join(format!("sample-{index}")), sample).expect("a written sample");
    }
    let arguments = format!(
        "fuzz\n-max_total_time={}\n-max_len=70000\n-timeout=10\n-artifact_prefix={1}-\n{1}",
        variable("CAPKV_FUZZ_SECONDS"),
        folder.display()
    );
    let as_c = |argument| CString::new(argument).expect("no null byte").into_raw();
    let mut arguments: Vec<_> = arguments.lines().map(as_c).collect();
    let mut count = c_int::try_from(arguments.len()).expect("few arguments");
    let check: *const (dyn Fn(&[u8]) -> bool + '_) = &raw const check;
    // SAFETY: libFuzzer calls back on this thread and only within this call, which `check` and the arguments outlive.
    unsafe {
        CHECK.set(Some(std::mem::transmute::<
            *const (dyn Fn(&[u8]) -> bool + '_),
            *const Check,
        >(check)));
        LLVMFuzzerRunDriver(&raw mut count, &mut arguments.as_mut_ptr(), try_input);
    }
}

extern "C" fn try_input(data: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of this length, and `run` has stored a check that is still alive.
    let (input, check) = unsafe {
        (
            std::slice::from_raw_parts(data, length),
            CHECK.get().map(|check| &*check),
        )
    };
    if catch_unwind(AssertUnwindSafe(|| check.map(|check| check(input)))).is_err() {
        // On this signal libFuzzer saves the input.
        std::process::abort();
    }
    0
}
