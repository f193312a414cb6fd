//! The controller's own probes and metrics.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{
    config::{ListenAddress, SocketKey, Transport},
    net::listen,
    observe::Counter,
    runtime::Task,
};

#[derive(Default)]
pub struct Metrics {
    /// Those that went through, and those that have to be repeated.
    pub passes: [Counter; 2],
    pub writes: Counter,
    resources: AtomicUsize,
    is_connected: AtomicBool,
    is_leading: AtomicBool,
}

impl Metrics {
    pub fn set_resources(&self, count: usize) {
        self.resources.store(count, Relaxed);
    }

    pub fn set_connected(&self) {
        self.is_connected.store(true, Relaxed);
    }

    pub fn set_leading(&self) {
        self.is_leading.store(true, Relaxed);
    }

    fn text(&self) -> String {
        let family = |name: &str, kind, help, series: &[(&str, String)]| {
            let lines = series
                .iter()
                .map(|(labels, value)| format!("evenkeel_controller_{name}{labels} {value}\n"));
            format!(
                "# HELP evenkeel_controller_{name} {help}\n# TYPE evenkeel_controller_{name} {kind}\n{}",
                lines.collect::<Vec<_>>().concat()
            )
        };
        let [ok, failed] = self.passes.each_ref().map(|passes| passes.get().to_string());
        [
            family(
                "leader",
                "gauge",
                "Whether this replica holds the Lease.",
                &[("", u8::from(self.is_leading.load(Relaxed)).to_string())],
            ),
            family(
                "resources",
                "gauge",
                "The resources that it looks after.",
                &[("", self.resources.load(Relaxed).to_string())],
            ),
            family(
                "reconciles_total",
                "counter",
                "Passes over a resource.",
                &[(r#"{result="ok"}"#, ok), (r#"{result="error"}"#, failed)],
            ),
            family(
                "writes_total",
                "counter",
                "Changes asked of the API server, but for the Lease.",
                &[("", self.writes.get().to_string())],
            ),
        ]
        .concat()
    }

    /// A standby is ready too, or an upgrade would wait for ever.
    fn respond<B>(&self, request: &Request<B>) -> Response<String> {
        let (status, body) = match request.uri().path() {
            "/readyz" if !self.is_connected.load(Relaxed) => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the API server has not answered yet\n".to_owned(),
            ),
            "/healthz" | "/readyz" => (StatusCode::OK, "ok\n".to_owned()),
            "/metrics" => (StatusCode::OK, self.text()),
            _ => (StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics\n".to_owned()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(
            http::header::CONTENT_TYPE,
            http::HeaderValue::from_static("text/plain; version=0.0.4"),
        );
        response
    }
}

pub fn serve(address: ListenAddress, metrics: Arc<Metrics>) -> Result<Task, String> {
    if matches!(address, ListenAddress::Unix(_)) {
        return Err("the kubelet needs a port to probe".to_owned());
    }
    let (socket, _) = listen::bind_alone(&SocketKey { transport: Transport::Tcp, address })
        .map_err(|error| error.to_string())?;
    let (listener, slots) = (
        TcpListener::from_std(socket.into()).map_err(|error| error.to_string())?,
        Arc::new(Semaphore::new(64)),
    );
    Ok(Task::spawn(async move {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let metrics = metrics.clone();
            tokio::task::spawn_local(async move {
                let service = service_fn(|request| {
                    std::future::ready(Ok::<_, Infallible>(metrics.respond(&request)))
                });
                let exchange = http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(stream), service);
                drop((tokio::time::timeout(Duration::from_secs(5), exchange).await, slot));
            });
        }
    }))
}
