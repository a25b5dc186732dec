//! Damages good samples and gives them to a parser: at random in `make test`, and guided by coverage in `make fuzz`.

#[expect(unsafe_code, reason = "libFuzzer has only an interface for C")]
mod guided;

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const TOKENS: [&str; 36] = [
    "\n",
    "\r\n",
    "\t",
    " ",
    "  ",
    ": ",
    "- ",
    ",",
    "[",
    "]",
    "{",
    "}",
    "'",
    "\"",
    "#",
    "&a ",
    "*a",
    "<<: ",
    "!!binary ",
    "|\n",
    "---\n",
    "null",
    "true",
    "0",
    "-1",
    "1e999",
    "99999999999999999999",
    ".",
    "/",
    "../",
    "@",
    "\\",
    "\0",
    "é",
    "\u{a0}",
    "\u{feff}",
];

#[derive(Clone, Debug)]
enum Edit {
    Insert(Vec<u8>),
    Remove(usize),
    /// Inserts this many bytes from that place of that sample.
    Splice(usize, Index, Index),
}

/// `check` panics on a fault, and returns whether the parser accepted the input. It must accept every sample
/// and some damaged ones, or the fuzzer would be testing only a first refusal.
pub fn run(samples: &[&str], check: impl Fn(&[u8]) -> bool) {
    samples
        .iter()
        .for_each(|sample| assert!(check(sample.as_bytes()), "refused the sample {sample:?}"));
    if cfg!(fuzzing) {
        return guided::run(samples, check);
    }
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect("a number"));
    let (cases, seed): (u32, _) = (setting("CAPKV_FUZZ_CASES", 2000), setting("CAPKV_FUZZ_SEED", 1));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed.into()),
        failure_persistence: None,
        ..Config::default()
    };
    let edit = prop_oneof![
        select(&TOKENS[..]).prop_map(|token| Edit::Insert(token.into())),
        any::<u8>().prop_map(|byte| Edit::Insert(vec![byte])),
        (1..12_usize).prop_map(Edit::Remove),
        (1..60_usize, any::<Index>(), any::<Index>())
            .prop_map(|(length, sample, at)| Edit::Splice(length, sample, at)),
    ];
    let inputs = (
        any::<Index>(),
        prop::collection::vec((any::<Index>(), edit), 1..5),
    );
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(
        &inputs.prop_map(|(sample, edits)| damaged(samples, sample, edits)),
        |input| {
            accepted.set(accepted.get() + u32::from(check(&input.0)));
            Ok(())
        },
    );
    outcome.unwrap_or_else(|failure| panic!("seed {seed}: {failure}"));
    assert!(
        accepted.get() > cases / 200,
        "only {} of {cases} inputs were accepted",
        accepted.get()
    );
}

struct Input(Vec<u8>);

impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

fn damaged(samples: &[&str], sample: Index, edits: Vec<(Index, Edit)>) -> Input {
    let mut bytes = sample.get(samples).as_bytes().to_vec();
    for (at, edit) in edits {
        let at = at.index(bytes.len() + 1);
        let (end, new) = match edit {
            Edit::Insert(new) => (at, new),
            Edit::Remove(length) => (bytes.len().min(at + length), Vec::new()),
            Edit::Splice(length, sample, from) => {
                let source = sample.get(samples).bytes();
                (
                    at,
                    source
                        .clone()
                        .skip(from.index(source.len()))
                        .take(length)
                        .collect(),
                )
            }
        };
        bytes.splice(at..end, new);
    }
    Input(bytes)
}
