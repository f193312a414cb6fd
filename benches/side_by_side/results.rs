//! What was measured, and the table of it.

use serde::Serialize;

use crate::{contenders::Contender, workloads::Workload};

#[derive(Serialize)]
pub struct Measurement {
    pub workload: Workload,
    /// evenkeel is the first.
    pub contenders: Vec<Contender>,
    /// In each, a sample for each contender.
    pub rounds: Vec<Vec<Sample>>,
    pub voided: usize,
}

#[derive(Serialize)]
pub struct Sample {
    pub units: f64,
    pub cpu_microseconds: f64,
}

impl Sample {
    fn cost(&self) -> f64 {
        self.cpu_microseconds / self.units
    }
}

pub fn table(measurements: &[Measurement]) -> String {
    let row = |cells: [&str; 6]| {
        format!(
            "{:<14}{:<10}{:>24}{:>12}{:>22}{:>10}\n",
            cells[0], cells[1], cells[2], cells[3], cells[4], cells[5]
        )
    };
    let mut table = row(["workload", "proxy", "CPU", "a second", "over evenkeel's", "rounds"]);
    for Measurement { workload, contenders, rounds, voided } in measurements {
        for (index, contender) in contenders.iter().enumerate() {
            let [_, cost, _] = quartiles(rounds.iter().map(|round| round[index].cost()));
            let [_, rate, _] = quartiles(rounds.iter().map(|round| round[index].units));
            // Ratios are taken within a round, where the machine's mood is most alike.
            let [low, ratio, high] =
                quartiles(rounds.iter().map(|round| round[index].cost() / round[0].cost()));
            table += &row([
                &workload.name(),
                contender.name(),
                &format!("{cost:.1} µs/{}", workload.unit()),
                &format!("{rate:.0}"),
                &if index == 0 {
                    String::new()
                } else {
                    format!("{ratio:.2} ({low:.2} to {high:.2})")
                },
                &format!("{} of {}", rounds.len(), rounds.len() + voided),
            ]);
        }
    }
    table
        + "\nMedians, with the quartiles in brackets. A ratio above 1 means that evenkeel is cheaper."
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values.get(values.len() * quarter / 4).copied().unwrap_or(f64::NAN))
}
