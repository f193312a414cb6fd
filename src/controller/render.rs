//! Renders a resource for one reconcile.
//!
//! The regexes in a fragment can take seconds to compile. So a resource with fragments is rendered
//! on another thread, where it does not delay the Lease, and only once for each generation.

use kube::api::DynamicObject;

use super::{cluster, sync_error::SyncError};
use crate::{
    nginxlb::{DesiredState, Exposure, InvalidSpec, RenderOptions, Resource, SourceCheck, Warning},
    runtime,
};

/// All that follows from a resource's spec.
pub struct RenderedResource {
    pub desired: Result<DesiredState, SyncError>,
    pub warnings: Vec<Warning>,
    pub source_checks: Vec<SourceCheck>,
}

/// Renders one resource.
#[derive(Default)]
pub struct Renderer {
    /// The last result for a resource with fragments.
    cached: Option<(Inputs, Result<DesiredState, SyncError>)>,
}

/// The generation of the spec, and the one option that can change while the controller runs.
type Inputs = (Option<i64>, Exposure);

impl Renderer {
    pub async fn render(
        &mut self,
        object: &DynamicObject,
        options: RenderOptions,
    ) -> RenderedResource {
        let resource = match Resource::new(&cluster::to_json(object)) {
            Ok(resource) => resource,
            Err(invalid) => {
                return RenderedResource {
                    desired: Err(invalid.into()),
                    warnings: Vec::new(),
                    source_checks: Vec::new(),
                };
            }
        };
        let warnings = resource.warnings();
        let source_checks = resource.source_checks();
        let inputs = (object.metadata.generation, options.exposure);
        let desired = match self.cached.take() {
            _ if !resource.has_fragments() => {
                resource.desired_state(&options).map_err(SyncError::from)
            }
            Some((cached_inputs, desired)) if cached_inputs == inputs => self.keep(inputs, desired),
            _ => {
                let desired = render_on_another_thread(resource, options).await;
                self.keep(inputs, desired)
            }
        };
        RenderedResource { desired, warnings, source_checks }
    }

    fn keep(
        &mut self,
        inputs: Inputs,
        desired: Result<DesiredState, SyncError>,
    ) -> Result<DesiredState, SyncError> {
        self.cached = Some((inputs, desired.clone()));
        desired
    }
}

async fn render_on_another_thread(
    resource: Resource,
    options: RenderOptions,
) -> Result<DesiredState, SyncError> {
    let rendered = runtime::run_blocking(move || resource.desired_state(&options)).await;
    let panicked =
        || Err(InvalidSpec(vec!["spec: rendering it panicked; this is a bug".to_owned()]));
    Ok(rendered.unwrap_or_else(panicked)?)
}
