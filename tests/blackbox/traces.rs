//! Trace context and spans. The collectors here decode with OpenTelemetry's own message types.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
};

use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
    },
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use prost::Message as _;
use rustix::process::Signal;

use crate::kit::*;

/// What a collector has received.
#[derive(Clone, Default)]
struct Received(Arc<Mutex<(Vec<KeyValue>, Vec<Span>)>>);

impl Received {
    fn add(&self, message: &[u8]) {
        let (resource, spans) = &mut *self.0.lock().unwrap();
        for batch in ExportTraceServiceRequest::decode(message).unwrap().resource_spans {
            *resource = batch.resource.unwrap().attributes;
            spans.extend(batch.scope_spans.into_iter().flat_map(|scope| scope.spans));
        }
    }

    /// Waits for exactly `count` spans.
    #[track_caller]
    fn spans(&self, count: usize) -> Vec<Span> {
        until(&format!("{count} spans have arrived"), || self.0.lock().unwrap().1.len() >= count);
        let spans = self.0.lock().unwrap().1.clone();
        assert_eq!(spans.len(), count, "{spans:#?}");
        spans
    }

    fn resource(&self, key: &str) -> String {
        attribute(&self.0.lock().unwrap().0, key)
    }
}

/// Starts a collector for OTLP over HTTP, which answers with the status that the last value holds.
fn http_collector() -> (HttpUpstream, Received, Arc<AtomicU16>) {
    let (received, status) = (Received::default(), Arc::new(AtomicU16::new(200)));
    let (spans, current) = (received.clone(), status.clone());
    let collector = HttpUpstream::scripted(move |request| {
        assert_eq!(request.first_line, "POST /v1/traces HTTP/1.1");
        assert_eq!(request.header("content-type"), Some("application/x-protobuf"));
        let status = current.load(SeqCst);
        if status == 200 {
            spans.add(&request.body);
        }
        response(status, "")
    });
    (collector, received, status)
}

/// Starts a collector for OTLP over gRPC, which requires an API key.
fn grpc_collector(settings: http2::Settings) -> (http2::Upstream, Received) {
    let received = Received::default();
    let spans = received.clone();
    let collector = http2::Upstream::with(settings, move |request, mut reply| {
        let spans = spans.clone();
        async move {
            let request = http2::Whole::read(request.into_parts()).await?;
            assert_eq!(
                request.head.uri.path(),
                "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
            );
            assert_eq!(request.head.headers["x-api-key"], "key");
            let (prefix, message) = request.body.split_at(5);
            assert_eq!(
                prefix,
                [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes()].concat()
            );
            spans.add(message);
            let mut output = reply.send_response(http2::head(200), false)?;
            output.send_data(vec![0; 5].into(), false)?;
            output.send_trailers(http2::fields("grpc-status", "0"))
        }
    });
    (collector, received)
}

fn tracing_to(collector: SocketAddr) -> String {
    format!("[tracing]\nendpoint = 'http://{collector}'\ninterval = '50ms'\n")
}

fn responding(front: SocketAddr) -> String {
    format!("[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond.body = '$trace_id'\n")
}

/// Returns an attribute as text, with `#` before a number. It is empty if there is none.
fn attribute(attributes: &[KeyValue], key: &str) -> String {
    match attributes.iter().find(|pair| pair.key == key).and_then(|pair| pair.value.clone()?.value)
    {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => format!("#{number}"),
        other => other.map(|value| format!("{value:?}")).unwrap_or_default(),
    }
}

fn is_error(span: &Span) -> bool {
    span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error)
}

fn spans_with(balancer: &Balancer, result: &str) -> u64 {
    balancer.metric(&format!("evenkeel_spans_total{{result=\"{result}\"}}"))
}

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const PARENT: &str = "00000000000000a1";

fn traceparent(flags: &str) -> String {
    format!("traceparent: 00-{TRACE}-{PARENT}-{flags}\r\ntracestate: a=1\r\n")
}

#[test]
fn a_request_continues_its_trace_with_a_span_for_each_attempt() {
    let ((collector, received, _), upstream) = (http_collector(), HttpUpstream::mirror());
    let (front, dead) = (free_address(), free_address());
    let balancer = Balancer::start(&format!(
        "{}service_name = 'edge'\nresource.region = 'north'\n{}access_log = 'json'\n\
         route = [{{ path = '/api', trace.attributes.tenant = '$header_x_tenant' }}]\n\
         [pool.main]\nupstreams = ['{dead}', {{ address = '{}', backup = true }}]\nhealth.check = 'none'",
        tracing_to(collector.address),
        pooled_listener("http", front),
        upstream.address
    ));
    let seen =
        ask(front, "GET /api/a?key=secret", &(traceparent("01") + "X-Tenant: blue\r\n")).mirrored();

    let spans = received.spans(3);
    let [request, failed, served] = &spans[..] else { unreachable!() };
    assert!(spans.iter().all(|span| hex::encode(&span.trace_id) == TRACE));
    assert_eq!(
        (request.name.as_str(), request.kind(), request.trace_state.as_str()),
        ("GET /api", SpanKind::Server, "a=1")
    );
    assert_eq!(hex::encode(&request.parent_span_id), PARENT);
    let keys = ["url.path", "http.route", "http.response.status_code", "client.address", "tenant"];
    assert_eq!(
        keys.map(|key| attribute(&request.attributes, key)),
        ["/api/a", "/api", "#200", "127.0.0.1", "blue"]
    );
    for attempt in [failed, served] {
        assert_eq!((attempt.kind(), &attempt.parent_span_id), (SpanKind::Client, &request.span_id));
        let times = [
            request.start_time_unix_nano,
            attempt.start_time_unix_nano,
            attempt.end_time_unix_nano,
            request.end_time_unix_nano,
        ];
        assert!(times.is_sorted(), "{times:?}");
    }
    let keys =
        ["server.port", "error.type", "http.response.status_code", "http.request.resend_count"];
    let port = |address: SocketAddr| format!("#{}", address.port());
    assert_eq!(
        keys.map(|key| attribute(&failed.attributes, key)),
        [&port(dead), "connection_refused", "", ""]
    );
    assert_eq!(
        keys.map(|key| attribute(&served.attributes, key)),
        [&port(upstream.address), "", "#200", "#1"]
    );
    assert_eq!([request, failed, served].map(is_error), [false, true, false]);
    assert!(!format!("{spans:?}").contains("secret"));

    let expected = format!("00-{TRACE}-{}-01", hex::encode(&served.span_id));
    assert_eq!(
        (seen.header("traceparent"), seen.header("tracestate")),
        (Some(expected.as_str()), Some("a=1"))
    );
    assert_eq!(["service.name", "region"].map(|key| received.resource(key)), ["edge", "north"]);
    until("the log has the trace", || balancer.process.stdout().contains(TRACE));
}

#[test]
fn the_context_that_an_upstream_gets_follows_the_setting() {
    let (collector, ..) = http_collector();
    let (front, upstream) = (free_address(), HttpUpstream::mirror());
    let routes = "route = [{ path = '/off', trace = false }, { path = '/extract', trace.context = 'extract' },\
                  { path = '/inject', trace.context = 'inject' }, { path = '/removed', request_headers.remove = 'traceparent' }]";
    let _balancer = Balancer::start(
        &(tracing_to(collector.address) + &listener("http", front, &[upstream.address]) + routes),
    );
    let seen = |path: &str, headers: &str| {
        let request = ask(front, &format!("GET {path}"), headers).mirrored();
        let header = request.header("traceparent").unwrap_or_default();
        (
            header.contains(TRACE),
            header.contains(PARENT),
            header.rsplit('-').next().unwrap().to_owned(),
            request.header("tracestate").is_some(),
        )
    };
    assert_eq!(seen("/", &traceparent("00")), (true, false, "00".into(), true));
    assert_eq!(seen("/", &traceparent("zz")), (false, false, "01".into(), false));
    assert_eq!(seen("/off", &traceparent("01")), (true, true, "01".into(), true));
    assert_eq!(seen("/extract", &traceparent("01")), (true, true, "01".into(), true));
    assert_eq!(seen("/inject", &traceparent("00")), (false, false, "01".into(), false));
    assert_eq!(seen("/removed", &traceparent("01")), (false, false, String::new(), true));
}

#[test]
fn sampling_follows_the_parent_and_otherwise_the_percentage_and_the_condition() {
    let ((collector, received, _), front) = (http_collector(), free_address());
    let routes = "route = [{ path = '/half', trace.sample = 50 }, { path = '/own', trace.follow_parent = false },\
                  { path = '/if', trace.if = '$param_on' }, { path = '/off', trace = false },\
                  { path = '/moved', trace = false, steps = [{ rewrite = '/yes', then = 'route' }] }]";
    let mut balancer =
        Balancer::start(&(tracing_to(collector.address) + &responding(front) + routes));
    for (target, flags) in [
        ("/no", "00"),
        ("/yes", "01"),
        ("/own", "00"),
        ("/if/no", "01"),
        ("/if/yes?on=1", "01"),
        ("/off", "01"),
        ("/moved", "01"),
    ] {
        ask(front, &format!("GET {target}"), &traceparent(flags));
    }
    for _ in 0..200 {
        get(front, "/half");
    }
    balancer.process.signal(Signal::TERM);
    balancer.process.finish();
    let paths = received
        .0
        .lock()
        .unwrap()
        .1
        .iter()
        .map(|span| attribute(&span.attributes, "url.path"))
        .collect::<Vec<_>>();
    let (half, mut others): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path == "/half");
    others.sort();
    assert_eq!(others, ["/if/yes", "/own", "/yes"]);
    // This fails by chance less than once in a trillion runs.
    assert!((45..=155).contains(&half.len()), "{}", half.len());
}

#[test]
fn spans_wait_for_a_collector_that_is_down_until_the_queue_is_full() {
    let ((collector, received, status), front) = (http_collector(), free_address());
    status.store(503, SeqCst);
    let balancer = Balancer::start(
        &(tracing_to(collector.address) + "queue_size = 5\nbatch_size = 2\n" + &responding(front)),
    );
    let ids: Vec<_> = (0..8).map(|_| get(front, "/").text()).collect();
    balancer.await_log("cannot export spans: the response was 503");
    assert_eq!(spans_with(&balancer, "dropped"), 3);
    status.store(200, SeqCst);
    let exported: Vec<_> =
        received.spans(5).iter().map(|span| hex::encode(&span.trace_id)).collect();
    assert_eq!(exported, ids[..5]);
    until("they are counted", || spans_with(&balancer, "exported") == 5);

    status.store(400, SeqCst);
    get(front, "/");
    until("the rejected span is given up", || spans_with(&balancer, "rejected") == 1);
}

#[test]
fn the_spans_that_a_collector_rejects_in_a_partial_success_are_counted() {
    let partial_success =
        Some(ExportTracePartialSuccess { rejected_spans: 1, error_message: "too old".into() });
    let answer = response(200, ExportTraceServiceResponse { partial_success }.encode_to_vec());
    let (collector, front) = (HttpUpstream::scripted(move |_| answer.clone()), free_address());
    let balancer = Balancer::start(&(tracing_to(collector.address) + &responding(front)));
    get(front, "/");
    balancer.await_log("too old");
    until("it is counted", || spans_with(&balancer, "rejected") == 1);
}

#[test]
fn a_reload_turns_tracing_on_and_a_shutdown_sends_the_last_spans_over_grpc_with_tls() {
    let authority = tls::Authority::new();
    let mut server = (*authority.issue("localhost").server(None)).clone();
    server.alpn_protocols = vec![b"h2".to_vec()];
    let (collector, received) =
        grpc_collector(http2::Settings { tls: Some(server.into()), ..Default::default() });
    let front = free_address();
    let balancer = authority.launch().start(&responding(front));
    assert_eq!(get(front, "/").text(), "");
    balancer.reload(&format!(
        "[tracing]\nendpoint = 'https://localhost:{}'\nprotocol = 'grpc'\nca = 'ca.crt'\ninterval = '1h'\nheaders.X-Api-Key = 'key'\n{}",
        collector.address.port(),
        responding(front)
    ));
    let id = get(front, "/").text();
    balancer.process.signal(Signal::TERM);
    assert_eq!(hex::encode(&received.spans(1)[0].trace_id), id);
}

#[test]
fn the_otel_directives_give_the_spans_and_the_variables_of_nginx() {
    let ((collector, received), front) =
        (grpc_collector(http2::Settings::default()), free_address());
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "load_module modules/ngx_otel_module.so;
         http {{
             otel_exporter {{ endpoint {}; interval 50ms; header X-Api-Key key; }}
             otel_service_name shop;
             otel_trace_context propagate;
             server {{
                 listen {front};
                 location /off {{ return 200 $otel_trace_id; }}
                 location /parent {{
                     otel_trace $otel_parent_sampled;
                     otel_span_attr http.flavor $request_method;
                     return 500 '$otel_span_id $otel_parent_id';
                 }}
             }}
         }}",
        collector.address
    ));
    assert_eq!(ask(front, "GET /off", &traceparent("01")).text(), TRACE);
    ask(front, "GET /parent/unsampled", &traceparent("00"));
    let ids = ask(front, "GET /parent/a?b", &traceparent("01")).text();
    let span = &received.spans(1)[0];
    assert_eq!(ids, format!("{} {PARENT}", hex::encode(&span.span_id)));
    let keys = ["http.target", "http.route", "http.status_code", "http.flavor"];
    assert_eq!(
        keys.map(|key| attribute(&span.attributes, key)),
        ["/parent/a?b", "/parent", "#500", "GET"]
    );
    assert_eq!(
        (span.name.as_str(), is_error(span), received.resource("service.name").as_str()),
        ("/parent", true, "shop")
    );
}

#[test]
fn tracing_without_a_usable_collector_is_refused() {
    let listener = responding(free_address());
    for (config, message) in [
        (format!("{listener}trace = true"), "`trace` needs a collector"),
        (format!("tracing.endpoint = 'collector:4317'\n{listener}"), "expected a URL"),
        (format!("tracing.endpoint = 'http://a:b@collector'\n{listener}"), "without credentials"),
        (
            format!("tracing.endpoint = 'http://collector:4317/v1/traces'\n{listener}"),
            "has no path",
        ),
    ] {
        assert!(config_error(&config).contains(message), "{config}");
    }
    let finished = check_nginx_conf("http { server { listen 80; otel_trace on; } }");
    assert!(finished.stderr.contains("needs an `otel_exporter`"), "{finished:?}");
}
