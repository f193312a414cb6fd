//! Reads `NginxLB` resources from a YAML or JSON file. The file may have several documents, and a
//! document may be the list that `kubectl get` prints.

use serde_json::Value;

use super::{
    config::{self, RunLocation},
    crd,
    resource::{InvalidSpec, Resource},
};
use crate::config::{Config, FileProblem, Report};

/// The resources of one file. There is at least one.
pub struct ResourceFile {
    /// The file's name, for error reports.
    file: String,
    pub resources: Vec<Resource>,
}

impl ResourceFile {
    /// Parses every `NginxLB` in `text`, and ignores objects of other kinds.
    pub fn parse(file: &str, text: &str) -> Result<Self, Report> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(text)
            .map_err(|error| Report::whole_file(file, error.without_snippet()))?;
        let api_version = format!("{}/{}", crd::GROUP, crd::VERSION);
        let mut resources = Vec::new();
        let mut errors = Vec::new();
        for object in documents.iter().flat_map(objects).filter(|object| is_nginxlb(object)) {
            let name = object["metadata"]["name"].as_str().unwrap_or(crd::KIND).escape_debug();
            match Resource::new(object) {
                Ok(_) if object["apiVersion"] != api_version => {
                    errors.push(format!("{name}: apiVersion: expected {api_version}"))
                }
                Ok(resource) => resources.push(resource),
                Err(invalid) => errors.push(format!("{name}: {invalid}")),
            }
        }
        if errors.is_empty() && resources.is_empty() {
            errors.push(format!("the file has no object with `kind: {}`", crd::KIND));
        }
        let parsed = Self { file: file.to_owned(), resources };
        if errors.is_empty() { Ok(parsed) } else { Err(parsed.report(InvalidSpec(errors))) }
    }

    /// Renders one config that serves all the resources.
    pub fn config(&self) -> Result<Config, Report> {
        config::render(&self.resources.iter().collect::<Vec<_>>(), RunLocation::Local)
            .map(|rendered| rendered.config)
            .map_err(|invalid| self.report(invalid))
    }

    /// Returns the warnings of all the resources, each prefixed with its resource's name.
    pub fn warnings(&self) -> Vec<String> {
        let mut messages = Vec::new();
        for resource in &self.resources {
            for warning in resource.warnings() {
                messages.push(format!("{}: {}", resource.name, warning.message));
            }
        }
        messages
    }

    /// Turns the errors of a resource into a report about this file.
    pub fn report(&self, invalid: InvalidSpec) -> Report {
        Report::from_problems(invalid.0.into_iter().map(|message| FileProblem {
            file: &self.file,
            place: None,
            message,
        }))
    }
}

/// Returns the items of a list, or else the document itself.
fn objects(document: &Value) -> &[Value] {
    match document["items"].as_array() {
        Some(items) => items,
        None => std::slice::from_ref(document),
    }
}

fn is_nginxlb(object: &Value) -> bool {
    object["kind"].as_str().is_some_and(|kind| kind.trim().eq_ignore_ascii_case(crd::KIND))
}

/// Prints each object as one YAML document.
pub fn to_yaml(objects: &[&Value]) -> Result<String, impl std::error::Error + use<>> {
    serde_saphyr::to_string_multiple(objects)
}
