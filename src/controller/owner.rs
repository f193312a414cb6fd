//! An `NginxLB` resource in its role as the owner of child objects.

use kube::{
    Api,
    api::{DeleteParams, DynamicObject, Preconditions},
};

use serde_json::Value;

use super::cluster::{self, Cluster};
use crate::nginxlb::Kind;

/// Identifies a resource, and gives access to the objects in its namespace.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub cluster: &'a Cluster,
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

impl<'a> Owner<'a> {
    pub fn new(cluster: &'a Cluster, resource: &'a DynamicObject) -> Self {
        let metadata = &resource.metadata;
        Self {
            cluster,
            namespace: metadata.namespace.as_deref().unwrap_or_default(),
            name: metadata.name.as_deref().unwrap_or_default(),
            uid: metadata.uid.as_deref().unwrap_or_default(),
        }
    }

    /// Returns a client for the objects of `kind` in the owner's namespace.
    pub fn api(self, kind: Kind) -> Api<DynamicObject> {
        self.cluster.namespaced(self.namespace, &cluster::api_resource(kind))
    }

    /// Reads an object from the API server. Returns `None` if it does not exist.
    pub async fn get(self, kind: Kind, name: &str) -> kube::Result<Option<Value>> {
        let object = cluster::with_timeout(self.api(kind).get_opt(name)).await?;
        Ok(object.as_ref().map(cluster::to_json))
    }

    /// Deletes an object if it still has this `uid`. It is not an error if the object is already
    /// gone (404), or has been replaced by another of the same name (409).
    pub async fn delete(self, kind: Kind, name: &str, uid: &str) -> kube::Result<()> {
        let params = DeleteParams::background()
            .preconditions(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
        match self.cluster.write(self.api(kind).delete(name, &params)).await {
            Ok(_) => tracing::info!(namespace = self.namespace, %kind, name, "deleted"),
            Err(error) if matches!(cluster::status_code(&error), Some(404 | 409)) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
