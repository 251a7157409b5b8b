//! Benchmarks. Contenders take turns within one run, so that ratios hold on a noisy machine.
//! Name parts to run only those: `make bench ONLY=lifecycle`.

#[path = "../../tests/rig/mod.rs"]
mod rig;

mod commands;
mod data;
mod encrypted;
mod fleet;
mod kubernetes;
mod lifecycle;
mod moves;
mod neighbours;
mod operations;
mod scale;
mod shared;
mod snapshots;

use std::time::{Duration, Instant};

type Part = (&'static str, fn());
const PARTS: &[Part] = &[
    ("lifecycle", lifecycle::run),
    ("split", lifecycle::split),
    ("operations", operations::run),
    ("scale", scale::run),
    ("neighbours", neighbours::run),
    ("fleet", fleet::run),
    ("data", data::run),
    ("encrypted", encrypted::run),
    ("commands", commands::run),
    ("reflink", snapshots::reflink),
    ("copy", snapshots::copy),
    ("transfer", snapshots::transfer),
    ("shared", shared::run),
    ("moves", moves::run),
    ("kubernetes", kubernetes::run),
];

fn main() {
    let only: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, run) in
        PARTS.iter().filter(|(name, _)| only.is_empty() || only.iter().any(|word| word == name))
    {
        println!("\n== {name}");
        // Each part's sandbox takes over its thread's mount namespace.
        std::thread::spawn(*run).join().unwrap();
    }
}

/// How long `work` takes, in milliseconds.
fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1000.0
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The median of what each contender measures, with the one who goes first changing every round.
fn in_turns<const N: usize>(rounds: usize, contenders: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..rounds {
        for turn in (0..N).map(|turn| (turn + round) % N) {
            // Lets the last contender's background work end.
            std::thread::sleep(Duration::from_millis(20));
            samples[turn].push(contenders[turn]());
        }
    }
    samples.map(median)
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}
