//! Writes a resource's status subresource and records its Events. Nothing is written while the
//! status is unchanged.

use std::collections::HashMap;

use kube::{
    Resource as _, ResourceExt,
    api::{DynamicObject, Patch},
    runtime::events::{Event, EventType, Recorder},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    cluster::{self, Cluster},
    conditions::TRANSIENT_REASONS,
};
use crate::{
    nginxlb::{
        Warning,
        status::{Condition, ConditionStatus, Status},
    },
    observe::warn_throttled,
};

/// Writes the status and the Events of one resource.
#[derive(Default)]
pub struct StatusWriter {
    last_written: Status,
    /// Recent resource versions whose stored status may differ from `last_written`. The version
    /// from before a write can still arrive from the watch. The version after a write differs too
    /// if the CRD is older than this release, because the API server then prunes fields. Comparing
    /// with either would repeat the write, in the second case forever.
    stale_versions: Vec<String>,
    /// One recorder for each message. A recorder treats all Events with the same reason as repeats
    /// of the first, and keeps only the first one's message.
    recorders: HashMap<String, Recorder>,
    /// The warnings of the last call to [`Self::warn_once`], and the generation that they were for.
    standing_warnings: Vec<Warning>,
    warned_generation: Option<i64>,
}

/// An Event to record once the status has been written.
struct PendingEvent {
    r#type: EventType,
    reason: String,
    message: String,
}

impl StatusWriter {
    /// Writes `status` if it has changed, and records Events for the conditions that changed.
    pub async fn publish(
        &mut self,
        cluster: &Cluster,
        object: &DynamicObject,
        mut status: Status,
    ) -> kube::Result<()> {
        let version = object.resource_version().unwrap_or_default();
        let stored = Status::deserialize(&object.data["status"]).unwrap_or_default();
        let previous =
            if self.stale_versions.contains(&version) { &self.last_written } else { &stored };
        stamp_conditions(&mut status, previous);
        if status == *previous {
            return Ok(());
        }
        let events = events(&status, previous);

        // A merge patch replaces the whole list of conditions, which removes any that are not ours.
        let patch = Patch::Merge(json!({ "metadata": { "uid": object.uid() }, "status": status }));
        let namespace = object.namespace().unwrap_or_default();
        let name = object.name_any();
        let api = cluster.namespaced(&namespace, &cluster::nginxlb_resource());
        let updated = cluster
            .write(api.patch_status::<Value>(&name, &cluster::patch_params(), &patch))
            .await?;
        self.last_written = status;
        let excess = self.stale_versions.len().saturating_sub(MAX_OLD_VERSIONS);
        self.stale_versions.drain(..excess);
        self.stale_versions.push(version);
        self.stale_versions.extend(updated.resource_version());

        for event in events {
            self.record(cluster, object, event).await;
        }
        Ok(())
    }

    /// Records an Event for each of `warnings` that is new since the last call. All count as new
    /// after a change to the spec, and after a start of the controller.
    pub async fn warn_once(
        &mut self,
        cluster: &Cluster,
        object: &DynamicObject,
        warnings: Vec<Warning>,
    ) {
        if self.warned_generation != object.metadata.generation {
            self.warned_generation = object.metadata.generation;
            self.standing_warnings.clear();
        }
        for warning in &warnings {
            if !self.standing_warnings.contains(warning) {
                self.record(cluster, object, warning.into()).await;
            }
        }
        self.standing_warnings = warnings;
    }

    /// Records one Event. A failure is logged, and the Event is not retried.
    async fn record(&mut self, cluster: &Cluster, object: &DynamicObject, event: PendingEvent) {
        let PendingEvent { r#type, reason, message } = event;
        tracing::info!(
            namespace = object.namespace(),
            name = object.name_any(),
            reason,
            "{message}"
        );
        if self.recorders.len() >= MAX_RECORDERS {
            self.recorders.clear();
        }
        let recorder = self
            .recorders
            .entry(message.clone())
            .or_insert_with(|| Recorder::new(cluster.client.clone(), REPORTER.into()));
        let event = Event {
            type_: r#type,
            reason,
            note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].to_owned()),
            action: "Reconcile".to_owned(),
            secondary: None,
        };
        let reference = object.object_ref(&cluster::nginxlb_resource());
        if let Err(error) = cluster.write(recorder.publish(&event, &reference)).await {
            warn_throttled!("cannot record an Event: {}", cluster::error_message(&error));
        }
    }
}

impl From<&Warning> for PendingEvent {
    fn from(warning: &Warning) -> Self {
        Self {
            r#type: EventType::Warning,
            reason: warning.reason.to_owned(),
            message: warning.message.clone(),
        }
    }
}

/// Sets each condition's generation and transition time. A condition keeps its previous transition
/// time unless its status has changed.
fn stamp_conditions(status: &mut Status, previous: &Status) {
    let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    for condition in &mut status.conditions {
        condition.observed_generation = status.observed_generation;
        condition.last_transition_time = match find_condition(previous, &condition.r#type) {
            Some(old) if old.status == condition.status => old.last_transition_time.clone(),
            _ => now.clone(),
        };
    }
}

/// Returns the Events for a change from `previous` to `status`.
fn events(status: &Status, previous: &Status) -> Vec<PendingEvent> {
    let mut events = Vec::new();
    for condition in &status.conditions {
        let has_changed = find_condition(previous, &condition.r#type)
            .is_none_or(|old| old.reason != condition.reason || old.message != condition.message);
        if has_changed && let Some(r#type) = event_type(condition) {
            events.push(PendingEvent {
                r#type,
                reason: condition.reason.clone(),
                message: condition.message.clone(),
            });
        }
    }
    events
}

/// Returns the type of Event that reports `condition`, or `None` if it needs no Event.
fn event_type(condition: &Condition) -> Option<EventType> {
    match (condition.status, condition.reason.as_str()) {
        (ConditionStatus::True, "Serving") => Some(EventType::Normal),
        (ConditionStatus::False, reason) if TRANSIENT_REASONS.contains(&reason) => None,
        (ConditionStatus::False, _) | (ConditionStatus::Unknown, "PodsUnreachable") => {
            Some(EventType::Warning)
        }
        _ => None,
    }
}

fn find_condition<'a>(status: &'a Status, r#type: &str) -> Option<&'a Condition> {
    status.conditions.iter().find(|condition| condition.r#type == r#type)
}

/// The `reportingController` of our Events.
const REPORTER: &str = "fcloudy.com/evenkeel";

/// The API server's limit on the message of an Event.
const MAX_NOTE_BYTES: usize = 1024;

/// Bounds the recorders of one resource. When they are dropped, a repeated message becomes a new
/// Event, and no longer raises the count of an earlier one.
const MAX_RECORDERS: usize = 8;

/// Bounds the versions that are remembered from earlier writes. If the watch lags further behind
/// than that, the status is written again needlessly.
const MAX_OLD_VERSIONS: usize = 8;
