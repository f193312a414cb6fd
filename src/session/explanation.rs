//! The record that `evenkeel explain` prints. The code that routes real traffic fills it in, when it
//! runs under a listener that has one.

use std::{
    fmt::Display,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use serde::Serialize;

use super::{ListenerContext, RouteContext, Session};
use crate::config::{Entry, KeyPath, Name, Setting};

#[derive(Default)]
pub struct Explanation {
    pub lines: Vec<Line>,
    pub summary: Summary,
    /// The position of the listener in the config.
    listener: KeyPath,
    /// The route whose rules apply.
    route: Option<Arc<RouteContext>>,
}

/// One line of an explanation.
pub struct Line {
    pub stage: Stage,
    pub text: String,
    /// The setting that has caused it, unless it is a default or comes from the client.
    pub setting: Option<Setting>,
}

/// The names of these stages are part of the output.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Listener,
    Site,
    Route,
    Step,
    Rewrite,
    Guard,
    Handler,
    File,
    Pool,
    Upstream,
    Request,
    Header,
    Parameter,
    Response,
    /// What the error log would get.
    Log,
}

/// Where the traffic ends up. The names of the fields are part of the JSON output.
#[derive(Default, Serialize)]
pub struct Summary {
    pub listener: Option<Name>,
    pub site: Option<Arc<str>>,
    pub route: Option<Arc<str>>,
    pub outcome: Outcome,
    pub handler: Option<&'static str>,
    pub file: Option<String>,
    pub pool: Option<Name>,
    pub upstreams: Vec<String>,
    pub request: Option<ExplainedRequest>,
    pub response: Option<ExplainedResponse>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Forwarded,
    Answered,
    /// The connection is closed, or the datagram is dropped, without a response.
    #[default]
    Dropped,
}

/// The request that an upstream would get. The names of headers are in lower case, and the lines of
/// a repeated header are joined.
#[derive(Default, Serialize)]
pub struct ExplainedRequest {
    pub method: String,
    pub target: String,
    pub headers: serde_json::Map<String, serde_json::Value>,
    pub parameters: serde_json::Map<String, serde_json::Value>,
}

/// A response that evenkeel would give itself.
#[derive(Default, Serialize)]
pub struct ExplainedResponse {
    /// An HTTP status as a number, or the name of a DNS response code.
    pub status: serde_json::Value,
    pub headers: serde_json::Map<String, serde_json::Value>,
}

/// An explanation that is being written.
#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Explanation>>);

impl Recorder {
    /// `index` is the listener's position in the config.
    pub fn new(index: usize, name: &Name) -> Self {
        let summary = Summary { listener: Some(name.clone()), ..Summary::default() };
        let listener = KeyPath::of("listener").index(index);
        let mut explanation = Explanation { summary, listener, ..Explanation::default() };
        explanation.add(Stage::Listener, name, Some(Setting::table(&explanation.listener)));
        Self(Arc::new(Mutex::new(explanation)))
    }

    pub fn edit<T>(&self, edit: impl FnOnce(&mut Explanation) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Explanation {
    pub fn add(&mut self, stage: Stage, text: impl Display, setting: Option<Setting>) {
        self.lines.push(Line { stage, text: text.to_string(), setting });
    }

    /// Like [`Self::add`], for a line that one of `keys` has caused in the current route.
    pub fn add_for_key(&mut self, stage: Stage, text: impl Display, keys: &'static [&'static str]) {
        self.add(stage, text, Some(self.setting(keys)));
    }

    /// Returns the setting with one of `keys` that is in effect in the current route.
    pub fn setting(&self, keys: &'static [&'static str]) -> Setting {
        Setting::key(self.route.as_ref().map_or(&self.listener, |route| &route.path), keys)
    }

    /// Records that `handler` produces the response, because of one of `keys`.
    pub fn set_handler(&mut self, handler: &'static str, keys: &'static [&'static str]) {
        self.summary.handler = Some(handler);
        self.add_for_key(Stage::Handler, handler, keys);
    }

    /// Records what becomes of the file at `path`.
    pub fn set_file(&mut self, path: &Path, verdict: &str) {
        self.summary.file = Some(path.display().to_string());
        let text = format!("{} {verdict}", path.display());
        self.add_for_key(Stage::File, text, &["files", "php", "try_files"]);
    }

    /// Records a CGI parameter of the request to the upstream.
    pub fn add_parameter(&mut self, name: &[u8], value: &[u8]) {
        let setting = self.setting(&["cgi"]).entry(Entry::named(name));
        let [name, value] = [name, value].map(String::from_utf8_lossy);
        self.add(Stage::Parameter, format!("{name}={value}"), Some(setting));
        let parameters = &mut self.summary.request.get_or_insert_default().parameters;
        parameters.insert(name.into_owned(), value.into());
    }

    /// Records that the traffic is routed again, so that its route is named even if it is the same.
    pub fn leave_route(&mut self) {
        self.route = None;
        self.summary.handler = None;
        self.summary.file = None;
    }

    /// Records the site and the route, if they have changed.
    fn enter(&mut self, site: Option<usize>, route: &Arc<RouteContext>) {
        if let Some((index, name)) = site.zip(route.site.as_ref())
            && self.summary.site.replace(name.clone()).is_none()
        {
            let text = if name.is_empty() { "the default site" } else { name };
            self.add(
                Stage::Site,
                text,
                Some(Setting::table(&self.listener.key("site").index(index))),
            );
        }
        let previous = self.route.replace(route.clone());
        self.summary.route.clone_from(&route.name);
        if previous.is_none_or(|previous| previous.path != route.path)
            && route.path.is_item_of("route")
        {
            let name = route.name.as_deref().unwrap_or_default();
            self.add(Stage::Route, name, Some(Setting::table(&route.path)));
        }
    }
}

impl Session {
    /// Returns whether this is no real traffic, so that nothing may be sent for it.
    #[inline]
    pub fn is_explained(&self) -> bool {
        self.listener_context.recorder.is_some()
    }

    /// Calls `edit` if the session [is explained](Self::is_explained).
    #[inline]
    pub fn explain(&self, edit: impl FnOnce(&mut Explanation)) {
        if let Some(recorder) = &self.listener_context.recorder {
            self.record(recorder, edit);
        }
    }

    #[cold]
    #[inline(never)]
    fn record(&self, recorder: &Recorder, edit: impl FnOnce(&mut Explanation)) {
        recorder.edit(|explanation| {
            explanation.enter(self.site, self.route_context());
            edit(explanation);
        });
    }
}

impl ListenerContext {
    /// Returns a copy whose traffic is explained to `recorder`.
    #[must_use]
    pub fn explained_to(&self, recorder: Recorder) -> Self {
        Self { recorder: Some(recorder), ..self.clone() }
    }
}
