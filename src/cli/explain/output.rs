//! Prints an explanation as a table or as JSON. `places` has the place in the config for each line.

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

pub fn table(explanation: &Explanation, places: &[Option<FileLine>]) -> io::Result<()> {
    let row = |stage: Stage, place: String, text: &str| {
        [Cell::text(json!(stage).as_str().unwrap_or_default()), Cell::text(place), Cell::text(text)]
    };
    let rows = explanation.lines.iter().zip(places).map(|(line, place)| {
        let place = place.as_ref().map(|FileLine { file, line }| format!("{file}:{line}"));
        row(line.stage, place.unwrap_or_default(), &line.text)
    });
    let is_dropped = explanation.summary.outcome == Outcome::Dropped;
    let dropped =
        is_dropped.then(|| row(Stage::Response, String::new(), "none; the traffic is dropped"));
    Table::new(["STAGE", "WHERE", "WHAT"], rows.chain(dropped))
        .write(&mut anstream::stdout().lock())
}

pub fn json(explanation: &Explanation, places: &[Option<FileLine>]) -> io::Result<()> {
    let steps = explanation.lines.iter().zip(places).map(|(line, place)| Step {
        stage: line.stage,
        text: &line.text,
        file: place.as_ref().map(|place| place.file.as_str()),
        line: place.as_ref().map(|place| place.line),
    });
    let document = Document { summary: &explanation.summary, steps: steps.collect() };
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&document)?)
}
