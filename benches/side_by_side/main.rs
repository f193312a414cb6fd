//! evenkeel beside its peers, in CPU time per unit of work. `docs/performance.md` has the method.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a broken rig should stop loudly"
)]
#![allow(clippy::cast_precision_loss, reason = "counts are far below 2^52")]

#[path = "../../tests/kit/mod.rs"]
mod kit;

mod contenders;
mod results;
mod rig;
mod workloads;

use std::{path::Path, process::ExitCode};

use clap::Parser;

use self::{rig::Rig, workloads::Workload};

#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Args {
    /// The workloads to run [default: all]
    workloads: Vec<Workload>,
    /// Rounds of one second for each contender
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let workloads = if args.workloads.is_empty() {
        clap::ValueEnum::value_variants()
    } else {
        args.workloads.as_slice()
    };
    let rig = Rig::new();
    let results: Vec<_> =
        workloads.iter().map(|&workload| rig.measure(workload, args.rounds.into())).collect();
    println!("{}", results::table(&results));

    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("side_by_side.json");
    std::fs::write(&path, serde_json::to_string_pretty(&results).unwrap()).unwrap();
    println!("Every round is in {}", path.display());
    if results.iter().any(|result| result.rounds.is_empty()) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
