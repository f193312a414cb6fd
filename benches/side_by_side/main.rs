//! Compares evenkeel with nginx, HAProxy and dnsdist by CPU time, instructions and memory.
//! `docs/performance.md` has the method.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a broken rig should stop loudly"
)]
#![allow(clippy::cast_precision_loss, reason = "counts are far below 2^52")]

#[path = "../../tests/kit/mod.rs"]
mod kit;

mod alone;
mod configs;
mod contenders;
mod instructions;
mod load;
mod memory;
mod namespaces;
mod results;
mod rig;
mod spinner;
mod upstream;
mod workloads;

use std::{path::PathBuf, process::ExitCode};

use clap::{
    Parser, ValueEnum,
    builder::{PossibleValue, PossibleValuesParser},
};

use self::{
    contenders::Contender,
    rig::Rig,
    upstream::Upstream,
    workloads::{Metric, Workload},
};

#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Args {
    /// The workloads to run [default: all, and then evenkeel at rest and through a large reload]
    #[arg(value_parser = workload_names())]
    workloads: Vec<String>,
    /// Rounds of one second for each contender
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure nothing, and leave the proxies running for a load tool of your own, until Enter
    #[arg(long, requires = "workloads")]
    serve: bool,
    /// The evenkeel to measure, such as the one in the image
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_evenkeel"), hide_default_value = true)]
    binary: PathBuf,
    /// Another build of evenkeel to measure beside it
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Run only these proxies
    #[arg(long, value_name = "PROXY,...", value_delimiter = ',')]
    only: Vec<Contender>,
    /// Where to write every round, the chart and callgrind's output [default: target/tmp]
    #[arg(long, value_name = "DIRECTORY", default_value = env!("CARGO_TARGET_TMPDIR"), hide_default_value = true)]
    output: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let workloads = select(&args.workloads);
    let rig = Rig::new(args.binary, args.against, args.only, args.output);
    if args.serve {
        serve(&rig, &workloads);
        return ExitCode::SUCCESS;
    }
    let results: Vec<_> =
        workloads.iter().map(|&workload| rig.measure(workload, args.rounds.into())).collect();
    println!("{}", results::table(&results));
    if args.workloads.is_empty() {
        println!("{}\n{}", alone::at_rest(&rig), alone::large_reload(&rig));
    }

    let path = rig.output.join("side_by_side.json");
    std::fs::write(&path, serde_json::to_string_pretty(&results).unwrap()).unwrap();
    std::fs::write(path.with_extension("svg"), results::chart(&results)).unwrap();
    println!("Every round is in {}, and a chart beside it.", path.display());
    if workloads.iter().any(|workload| workload.metric() == Metric::Instructions) {
        let profiles = rig.output.join("WORKLOAD.PROXY.callgrind");
        println!("For a profile, run callgrind_annotate {}", profiles.display());
    }
    if results.iter().any(|result| result.rounds.is_empty()) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

fn workload_names() -> PossibleValuesParser {
    let group = PossibleValue::new(ALL_INSTRUCTIONS).help("All four counts of instructions");
    let names = Workload::value_variants().iter().filter_map(Workload::to_possible_value);
    PossibleValuesParser::new(names.chain([group]))
}

/// Returns the workloads that `names` stand for, or all if there are no names.
fn select(names: &[String]) -> Vec<Workload> {
    let is_named = |name: &str| names.iter().any(|given| given == name);
    let mut workloads = Workload::value_variants().to_vec();
    if names.is_empty() && !rustix::process::geteuid().is_root() {
        eprintln!("The workloads between namespaces are left out, because they need root.");
        workloads.retain(|workload| workload.metric() != Metric::CoreTime);
    }
    if !names.is_empty() {
        workloads.retain(|workload| {
            let counts_instructions = workload.metric() == Metric::Instructions;
            is_named(&workload.name()) || (counts_instructions && is_named(ALL_INSTRUCTIONS))
        });
    }
    workloads
}

fn serve(rig: &Rig, workloads: &[Workload]) {
    let start = |&workload: &Workload| {
        assert!(workload.metric() != Metric::CoreTime, "--serve works only on loopback");
        let upstream = Upstream::start(workload);
        let proxies = rig.start(workload, &upstream);
        for (contender, proxy) in rig.contenders(workload).into_iter().zip(&proxies) {
            println!(
                "{:<22}{:<14}{}  pid {}",
                workload.name(),
                contender.name(),
                proxy.address,
                proxy.process.id()
            );
        }
        (proxies, upstream)
    };
    let _running: Vec<_> = workloads.iter().map(start).collect();
    println!("Enter stops them.");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// The name that selects every workload that counts instructions.
const ALL_INSTRUCTIONS: &str = "instructions";
