//! The Secrets and `ConfigMap`s whose files a rendered config refers to, and where they are found.

use std::collections::BTreeSet;

use super::{field, spec::CaSource};
use crate::config::FilePath;

/// An object that the pods mount as a directory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mount {
    Secret(String),
    ConfigMap(String),
}

/// Gives out the paths of mounted files, and records which objects they are in.
pub struct Mounts {
    /// Outside a pod, each object is a directory of its name beside the resource's file.
    is_in_pod: bool,
    /// They are sorted, so that reordering entries restarts no pod.
    pub used: BTreeSet<Mount>,
}

impl Mount {
    /// Returns the directory at which a pod mounts the object.
    pub fn directory(&self) -> String {
        match self {
            Self::Secret(name) => format!("/etc/evenkeel-tls/{name}"),
            Self::ConfigMap(name) => format!("/etc/evenkeel-ca/{name}"),
        }
    }
}

impl Mounts {
    pub fn new(is_in_pod: bool) -> Self {
        Self { is_in_pod, used: BTreeSet::new() }
    }

    /// Returns the paths of the certificate and the key in the TLS Secret that `field` names.
    pub fn key_pair(&mut self, field: &str, secret: &str) -> Result<(FilePath, FilePath), String> {
        let cert = self.file(field, Mount::Secret(secret.to_owned()), "tls.crt")?;
        let key = self.file(field, Mount::Secret(secret.to_owned()), "tls.key")?;
        Ok((cert, key))
    }

    /// Returns the path of the certificate authorities that `field` names.
    pub fn authorities(&mut self, field: &str, source: &CaSource) -> Result<FilePath, String> {
        let key = source.key.as_deref().unwrap_or("ca.crt");
        let is_key_character =
            |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if key.is_empty()
            || key == "."
            || key.starts_with("..")
            || !key.chars().all(is_key_character)
        {
            return Err(format!("{field}.key: expected a key such as ca.crt"));
        }
        let mount = match (&source.secret_name, &source.config_map_name) {
            (Some(name), None) => Mount::Secret(name.clone()),
            (None, Some(name)) => Mount::ConfigMap(name.clone()),
            _ => return Err(format!("{field}: expected either secretName or configMapName")),
        };
        self.file(field, mount, key)
    }

    fn file(&mut self, field: &str, mount: Mount, key: &str) -> Result<FilePath, String> {
        let (name, expected) = match &mount {
            Mount::Secret(name) => (name, "a Secret, such as shop-tls"),
            Mount::ConfigMap(name) => (name, "a ConfigMap, such as shop-ca"),
        };
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) || name.contains('/') {
            return Err(format!("{field}: expected the name of {expected}"));
        }
        let directory = if self.is_in_pod { mount.directory() } else { name.clone() };
        self.used.insert(mount);
        field::convert(field, format!("{directory}/{key}"))
    }
}
