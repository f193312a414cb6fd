//! Runs kubectl, and gives each test exclusive use of the cluster.

use std::{
    env,
    io::{BufReader, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    path::Path,
    process::{Command, Stdio},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::kit::*;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub const CRD: &str = "crd/nginxlbs.fcloudy.com";

/// A namespace that enforces the `restricted` Pod Security level. Dropping it deletes all that the
/// test has installed.
pub struct Rig {
    pub namespace: String,
    /// The manifests to delete on drop.
    installed: Vec<String>,
    _lock: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn empty() -> Self {
        static CLUSTER_LOCK: Mutex<()> = Mutex::new(());
        let alone = CLUSTER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        setting("KUBECONFIG");
        assert_eq!(
            run("kubectl", &["get", CRD, "--ignore-not-found"], "").unwrap(),
            "",
            "this cluster is in use; the tests would delete its balancers"
        );
        let rig = Self {
            namespace: format!("test-{:08x}", fastrand::u32(..)),
            installed: Vec::new(),
            _lock: alone,
        };
        rig.kubectl(&format!("create namespace {}", rig.namespace));
        rig.enforce("restricted");
        eventually("the namespace has its account", || rig.exists("serviceaccount/default"));
        rig
    }

    pub fn with_controller() -> Self {
        let mut rig = Self::empty();
        rig.install(&rig.kustomized());
        rig.established(CRD);
        rig.rolled_out("evenkeel-controller");
        rig
    }

    /// Returns the manifests of `config/default`, for this namespace and the image under test.
    pub fn kustomized(&self) -> String {
        self.kustomized_from(ROOT, &setting("EVENKEEL_IMAGE"))
    }

    /// Like [`Self::kustomized`], for the source in `root` and for `image`.
    pub fn kustomized_from(&self, root: &str, image: &str) -> String {
        let overlay = tempfile::tempdir().unwrap();
        let base = format!("{}{root}/config/default", "/..".repeat(16).trim_start_matches('/'));
        let (name, tag) = image.rsplit_once(':').unwrap();
        let text = format!(
            "namespace: {}\nresources: ['{base}']\nimages: [{{name: evenkeel, newName: '{name}', newTag: '{tag}'}}]",
            self.namespace
        );
        std::fs::write(overlay.path().join("kustomization.yaml"), text).unwrap();
        self.kubectl(&format!("kustomize {}", overlay.path().display()))
    }

    pub fn install(&mut self, manifests: &str) {
        self.installed.push(manifests.to_owned());
        self.kubectl_with("apply --server-side --force-conflicts -f -", manifests).unwrap();
    }

    /// Installs another project's CRD from `$EVENKEEL_CRDS`, or else a stand-in without a schema.
    pub fn install_crd(&mut self, file: &str, api_version: &str, kind: &str) {
        let (group, version) = api_version.split_once('/').unwrap();
        if let Some(directory) = env::var_os("EVENKEEL_CRDS") {
            self.install(&std::fs::read_to_string(Path::new(&directory).join(file)).unwrap());
        } else {
            // Bypass the test's output capture, because this fallback makes the test weaker.
            let mut stderr = std::io::stderr();
            writeln!(stderr, "EVENKEEL_CRDS is not set: {kind} gets a CRD without a schema")
                .unwrap();
            self.install(&schemaless(group, version, kind));
        }
        self.established(&format!("crd/{}s.{group}", kind.to_lowercase()));
    }

    /// Waits until a CRD is established. `kubectl wait` would fail at once while a new CRD's
    /// conditions are still null.
    pub fn established(&self, crd: &str) {
        eventually("the CRD is established", || {
            self.kubectl_with(&format!("wait {crd} --for condition=Established"), "").is_ok()
        });
    }

    pub fn enforce(&self, level: &str) {
        self.kubectl(&format!(
            "label --overwrite namespace {} pod-security.kubernetes.io/enforce={level}",
            self.namespace
        ));
    }

    /// Runs kubectl with `arguments`, which are split at spaces.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.kubectl_with(arguments, "").unwrap()
    }

    pub fn kubectl_with(&self, arguments: &str, input: &str) -> Result<String, String> {
        run(
            "kubectl",
            &["-n", &self.namespace].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>(),
            input,
        )
    }

    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.kubectl_with("apply -f -", manifests).unwrap();
    }

    /// Applies a resource, and waits until it is ready.
    #[track_caller]
    pub fn serve(&self, name: &str, spec: &str) {
        self.apply(&resource(name, spec));
        self.ready(name);
    }

    #[track_caller]
    pub fn ready(&self, name: &str) {
        self.kubectl(&format!("wait nginxlb/{name} --for condition=Ready --timeout 120s"));
    }

    #[track_caller]
    pub fn rolled_out(&self, deployment: &str) {
        self.kubectl(&format!("rollout status deployment/{deployment} --timeout 120s"));
    }

    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    pub fn exists(&self, object: &str) -> bool {
        !self.kubectl(&format!("get {object} --ignore-not-found -o name")).is_empty()
    }

    /// Returns the pods that have `label` and are not terminating.
    pub fn pods(&self, label: &str) -> Vec<Value> {
        let mut pods = self.get(&format!("pods -l {label}"))["items"].as_array().unwrap().clone();
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods
    }

    /// Waits until the pods with `label` are `count` in all, so that none is still terminating.
    #[track_caller]
    pub fn await_pod_count(&self, label: &str, count: usize) {
        eventually("the old pods have ended", || {
            self.get(&format!("pods -l {label}"))["items"].as_array().unwrap().len() == count
        });
    }

    /// Gives a Service or an Ingress an address, as its load balancer would.
    pub fn assign_address(&self, object: &str, ip: &str) {
        let status = json!({ "status": { "loadBalancer": { "ingress": [{ "ip": ip }] } } });
        self.kubectl(&format!("patch {object} --subresource status --type merge -p {status}"));
    }

    pub fn cluster_ip(&self, service: &str, port: u16) -> SocketAddr {
        let ip = &self.get(&format!("service/{service}"))["spec"]["clusterIP"];
        SocketAddr::new(ip.as_str().unwrap().parse().unwrap(), port)
    }

    /// Waits until a condition has this reason, and returns its message.
    #[track_caller]
    pub fn await_reason(&self, name: &str, condition: &str, reason: &str) -> String {
        let mut found = Value::Null;
        eventually(&format!("{condition} of {name} has the reason {reason}"), || {
            let resource = self.get(&format!("nginxlb/{name}"));
            let mut all = resource["status"]["conditions"].as_array().into_iter().flatten();
            found = all.find(|own| own["type"] == condition).cloned().unwrap_or_default();
            found["reason"] == reason
                && found["observedGeneration"] == resource["metadata"]["generation"]
        });
        found["message"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn await_event(&self, reason: &str) {
        eventually(&format!("there is the Event {reason}"), || {
            self.exists(&format!(
                "events --field-selector reason={reason},involvedObject.kind=NginxLB"
            ))
        });
    }

    /// Waits until the Service's first node port passes traffic, and returns its address.
    #[track_caller]
    pub fn node_port(&self, service: &str) -> SocketAddr {
        let port = &self.get(&format!("service/{service}"))["spec"]["ports"][0];
        let address =
            SocketAddr::new(node_ip(), port["nodePort"].as_u64().unwrap().try_into().unwrap());
        eventually("the node port is open", || {
            if port["protocol"] == "TCP" { is_open(address) } else { answers_dns(address) }
        });
        address
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let attempt = |arguments: &str, input: &str| {
            self.kubectl_with(arguments, input).unwrap_or_else(|error| error)
        };
        if std::thread::panicking() {
            for arguments in [
                "get nginxlbs,pods,services -o wide",
                "get events",
                "logs -l app.kubernetes.io/name=evenkeel-controller --tail 40",
            ] {
                println!("{}", attempt(arguments, ""));
            }
        }
        attempt("delete deployments,daemonsets,pods,services --all --wait=false", "");
        attempt(&format!("delete {CRD} --ignore-not-found"), "");
        for manifests in &self.installed {
            attempt("delete --ignore-not-found --wait=false -f -", manifests);
        }
        attempt(&format!("delete namespace {} --wait=false", self.namespace), "");
        attempt("wait --for delete crd/routes.route.openshift.io", "");
    }
}

/// Runs a program. Returns its stdout if it succeeds, or its stderr as the error.
pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let finished = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if finished.status.success() {
        Ok(text(finished.stdout))
    } else {
        Err(format!("{arguments:?}: {}", text(finished.stderr)))
    }
}

/// Like `until`, with the longer deadline and polling interval that a cluster needs.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(250));
    }
}

pub fn resource(name: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: fcloudy.com/v1alpha1, kind: NginxLB, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
    )
}

/// Returns a spec with one HTTP entry on a node port.
pub fn web(upstream: SocketAddr) -> String {
    format!(
        "loadbalancers: [{{protocol: HTTP, port: 80, serviceType: NodePort, upstreams: ['{upstream}']}}]"
    )
}

pub fn schemaless(group: &str, version: &str, kind: &str) -> String {
    let plural = kind.to_lowercase() + "s";
    format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {plural}.{group}}},
          spec: {{group: {group}, names: {{kind: {kind}, plural: {plural}}}, scope: Namespaced, versions: [{{name: {version}, served: true, storage: true,
          subresources: {{status: {{}}}}, schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}}}"
    )
    .replacen('{', "---\n{", 1)
}

pub fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; see tests/cluster/main.rs"))
}

/// Returns the name and the tag of the image under test.
pub fn image() -> (String, String) {
    setting("EVENKEEL_IMAGE")
        .rsplit_once(':')
        .map(|(name, tag)| (name.to_owned(), tag.to_owned()))
        .unwrap()
}

pub fn node_ip() -> IpAddr {
    setting("NODE_IP").parse().unwrap()
}

/// Returns a free address on this host that pods can reach.
pub fn outside() -> SocketAddr {
    SocketAddr::new(node_ip(), free_port())
}

pub fn named_upstream(name: &'static str) -> HttpUpstream {
    HttpUpstream::scripted_at(outside(), move |_| response(200, name))
}

pub fn clock_upstream(name: &'static str) -> UdpUpstream {
    UdpUpstream::scripted_at(outside(), move |request| {
        request.reply(&ntp::Clock::good(name).reply(&request.payload))
    })
}

pub fn udp_client(target: SocketAddr) -> UdpClient {
    UdpClient { socket: UdpSocket::bind(unused_source()).unwrap(), target }
}

/// Returns a client address that no recent connection has had. A reused one would match the node's
/// conntrack entry for the earlier connection, which may lead to a pod that is gone.
fn unused_source() -> SocketAddr {
    // These ports lie between the node ports and the ephemeral ports that `cluster up` sets.
    const PORTS: Range<u16> = 32_768..50_000;
    static USED: AtomicU16 = AtomicU16::new(0);
    let offset = USED.fetch_add(1, Relaxed) % (PORTS.end - PORTS.start);
    SocketAddr::new(node_ip(), PORTS.start + offset)
}

pub fn pod_address(pod: &Value, port: u16) -> SocketAddr {
    SocketAddr::new(pod["status"]["podIP"].as_str().unwrap().parse().unwrap(), port)
}

pub fn is_open(address: SocketAddr) -> bool {
    std::net::TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_ok()
}

pub fn answers_dns(address: SocketAddr) -> bool {
    let socket = UdpSocket::bind((node_ip(), 0)).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    // The send fails while kube-proxy still rejects the address.
    socket.send_to(&dns::query(1, "probe", 1), address).is_ok()
        && socket.recv(&mut [0; 512]).is_ok()
}

/// Starts a load that opens a new connection each round, which the node may send to any pod that it
/// considers ready.
pub fn load_on(front: SocketAddr) -> Load {
    Load::start(move || {
        let mut client = HttpClient(BufReader::new(connect_between(unused_source(), front)));
        client.write("GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
        assert_eq!(client.response().status(), 200);
        // At this pace, a conntrack entry expires before its client port is used again.
        let_pass(20);
    })
}
