//! Prints an explanation as a table or as JSON. `lines` has the line of each finding.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;

use crate::{
    cli::table::{Cell, Table},
    config::FileLine,
    session::{Explanation, Outcome, Stage, Summary},
};

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    steps: Vec<Step<'a>>,
}

#[derive(Serialize)]
struct Step<'a> {
    stage: Stage,
    text: &'a str,
    file: Option<&'a str>,
    line: Option<usize>,
}

pub fn table(explanation: &Explanation, lines: &[Option<FileLine>]) -> io::Result<()> {
    let row = |stage: Stage, place: String, text: &str| {
        [Cell::text(json!(stage).as_str().unwrap_or_default()), Cell::text(place), Cell::text(text)]
    };
    let findings = explanation.findings.iter().zip(lines).map(|(finding, line)| {
        let place = line.as_ref().map(|FileLine { file, line }| format!("{file}:{line}"));
        row(finding.stage, place.unwrap_or_default(), &finding.text)
    });
    let is_dropped = explanation.summary.outcome == Outcome::Dropped;
    let dropped =
        is_dropped.then(|| row(Stage::Response, String::new(), "none; the traffic is dropped"));
    Table::new(["STAGE", "WHERE", "WHAT"], findings.chain(dropped))
        .write(&mut anstream::stdout().lock())
}

pub fn json(explanation: &Explanation, lines: &[Option<FileLine>]) -> io::Result<()> {
    let steps = explanation.findings.iter().zip(lines).map(|(finding, line)| Step {
        stage: finding.stage,
        text: &finding.text,
        file: line.as_ref().map(|line| line.file.as_str()),
        line: line.as_ref().map(|line| line.line),
    });
    let document = Document { summary: &explanation.summary, steps: steps.collect() };
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&document)?)
}
