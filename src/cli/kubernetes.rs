//! The Kubernetes commands: `evenkeel controller`, `evenkeel render` and `evenkeel crd`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use serde_json::Value;

use super::{
    control_thread::on_control_thread,
    error::Error,
    flag_parsers::{examples, parse},
    signals::StopSignals,
};
use crate::{
    config::ListenAddress,
    controller::{self, Settings},
    loader::ConfigInput,
    nginxlb::{
        self, Exposure, IntOrString, Permission, PullPolicy, RenderOptions, Resources, StringMap,
        crd, names,
    },
};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(
        about = "Run the Kubernetes controller for NginxLB resources, in a pod or with $KUBECONFIG"
    )]
    #[command(after_help = examples(&["evenkeel controller --image registry.example/evenkeel:0.1.0"]))]
    Controller(Box<Controller>),
    #[command(
        about = "Print the TOML config or the Kubernetes objects for an NginxLB resource; needs no cluster"
    )]
    #[command(after_help = examples(&["evenkeel render dns.yaml", "kubectl get nginxlb -o yaml | evenkeel render /dev/stdin --manifests"]))]
    Render(Render),
    #[command(about = "Print the CustomResourceDefinition of NginxLB")]
    #[command(after_help = examples(&["evenkeel crd | kubectl apply --server-side -f -"]))]
    Crd,
}

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Controller {
    /// The image that the balancer pods run
    #[arg(long, env = "RELATED_IMAGE_EVENKEEL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: String,

    /// The pull policy for that image, unless a resource sets its own
    #[arg(long, value_name = "POLICY")]
    image_pull_policy: Option<PullPolicy>,

    /// A pull secret for that image, which must exist in each resource's namespace; may be repeated
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Vec<String>,

    /// Let a resource set its own image, which can then read any TLS Secret in its namespace
    #[arg(long)]
    allow_custom_image: bool,

    /// Let a resource use the host's network, and so any port of a node and whatever listens on its loopback
    #[arg(long, env = "EVENKEEL_ALLOW_HOST_NETWORK")]
    allow_host_network: bool,

    /// Let a resource run a pod on every node
    #[arg(long, env = "EVENKEEL_ALLOW_DAEMON_SET")]
    allow_daemon_set: bool,

    /// Let a resource forward in the nodes' kernels, with CAP_BPF and CAP_NET_ADMIN and past their firewalls
    #[arg(long, env = "EVENKEEL_ALLOW_FAST_PATH")]
    #[expect(clippy::doc_markdown, reason = "the comment is read in a terminal")]
    allow_fast_path: bool,

    /// A label for every object and pod that the controller creates; may be repeated
    #[arg(long, env = "EVENKEEL_DEFAULT_LABELS", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    default_label: Vec<(String, String)>,

    /// A request, such as cpu=50m, for pods that have no request or limit of that name; may be repeated
    #[arg(long, env = "EVENKEEL_DEFAULT_REQUESTS", value_name = "NAME=QUANTITY", value_delimiter = ',', value_parser = quantity)]
    default_request: Vec<(String, String)>,

    /// A limit, such as memory=256Mi, for pods that have no request or limit of that name; may be repeated
    #[arg(long, env = "EVENKEEL_DEFAULT_LIMITS", value_name = "NAME=QUANTITY", value_delimiter = ',', value_parser = quantity)]
    default_limit: Vec<(String, String)>,

    /// Watch only this namespace [default: all namespaces]
    #[arg(long, env = "WATCH_NAMESPACE", default_value = "", hide_default_value = true, value_parser = namespace)]
    namespace: String,

    /// The address on which to serve /healthz, /readyz and /metrics [default: none]
    #[arg(long, value_name = "ADDRESS", value_parser = parse::<ListenAddress>)]
    admin: Option<ListenAddress>,
}

#[derive(clap::Args)]
pub struct Render {
    /// A YAML or JSON file with one or more resources
    file: PathBuf,

    /// Print the Kubernetes objects instead of the TOML config
    #[arg(long)]
    manifests: bool,

    /// The image to use in those objects
    #[arg(long, default_value = concat!("evenkeel:", env!("CARGO_PKG_VERSION")))]
    image: String,

    /// Expose each hostname with a Route instead of an Ingress
    #[arg(long, requires = "manifests")]
    routes: bool,
}

impl Command {
    pub(super) fn run(self) -> Result<(), Error> {
        match self {
            Self::Controller(controller) => on_control_thread(controller.run()),
            Self::Render(render) => render.run(),
            Self::Crd => print_yaml(&[&crd::generate()]),
        }
    }
}

impl Controller {
    async fn run(self) -> Result<(), Error> {
        let flags = [
            (self.allow_custom_image, Permission::CustomImage),
            (self.allow_host_network, Permission::HostNetwork),
            (self.allow_daemon_set, Permission::DaemonSet),
            (self.allow_fast_path, Permission::FastPath),
        ];
        let quantities = |list: Vec<(String, String)>| {
            Some(list.into_iter().map(|(name, text)| (name, IntOrString(text.into()))).collect())
        };
        let options = RenderOptions {
            image: self.image,
            pull_policy: self.image_pull_policy,
            pull_secrets: self.image_pull_secret,
            permissions: flags
                .into_iter()
                .filter_map(|(is_set, own)| is_set.then_some(own))
                .collect(),
            default_labels: self.default_label.into_iter().collect(),
            default_resources: Resources {
                requests: quantities(self.default_request),
                limits: quantities(self.default_limit),
            },
            exposure: Exposure::Ingress,
        };
        let namespace = if self.namespace.is_empty() { None } else { Some(self.namespace) };
        let settings = Settings { options, namespace, admin: self.admin };
        let mut signals = StopSignals::install()?;
        let stop = async {
            signals.next().await;
        };
        Ok(controller::run(settings, stop).await?)
    }
}

impl Render {
    fn run(self) -> Result<(), Error> {
        let input = ConfigInput::from_path(&self.file);
        let document = input.read_resources()?;
        for warning in document.warnings() {
            writeln!(io::stderr(), "warning: {warning}")?;
        }
        if !self.manifests {
            return Ok(io::stdout().write_all(input.print(&document.config()?)?.as_bytes())?);
        }
        let exposure = if self.routes { Exposure::Route } else { Exposure::Ingress };
        let options = RenderOptions {
            image: self.image,
            pull_policy: None,
            pull_secrets: Vec::new(),
            permissions: Permission::ALL.to_vec(),
            default_labels: StringMap::new(),
            default_resources: Resources::default(),
            exposure,
        };
        let mut manifests = Vec::new();
        for resource in &document.resources {
            let desired =
                resource.desired_state(&options).map_err(|invalid| document.report(invalid))?;
            manifests.extend(desired.objects.into_iter().map(|object| object.manifest));
        }
        print_yaml(&manifests.iter().collect::<Vec<_>>())
    }
}

fn print_yaml(objects: &[&Value]) -> Result<(), Error> {
    let yaml = nginxlb::to_yaml(objects).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(io::stdout().write_all(yaml.as_bytes())?)
}

/// Parses the value of `--namespace`. An empty value means all namespaces.
fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-') {
        Ok(name.to_owned())
    } else {
        Err("expected the name of one namespace, or an empty value for all namespaces")
    }
}

/// Parses a value of `--default-label`. An invalid label would make the API server refuse every
/// object, and the Lease too.
fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = key_and_value(text).ok_or("expected KEY=VALUE, such as team=network")?;
    if names::is_reserved_label(&key) {
        return Err("the controller finds its objects by this label, so it cannot be set");
    }
    if !names::is_valid_label(&key, &value) {
        return Err(
            "expected a key and a value of up to 63 letters, digits, `-`, `_` and `.`; the key may begin with a domain and `/`",
        );
    }
    Ok((key, value))
}

/// Parses a value of `--default-request` or `--default-limit`.
fn quantity(text: &str) -> Result<(String, String), &'static str> {
    const SUFFIXES: [&str; 14] =
        ["", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let expected = "expected NAME=QUANTITY, such as cpu=50m or memory=64Mi";
    let (name, quantity) = key_and_value(text).ok_or(expected)?;
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let is_valid = number.parse::<f64>().is_ok_and(|number| number >= 0.0)
        && SUFFIXES.contains(&&quantity[number.len()..]);
    if is_valid { Ok((name, quantity)) } else { Err(expected) }
}

fn key_and_value(text: &str) -> Option<(String, String)> {
    let (key, value) = text.split_once('=')?;
    let key = key.trim();
    if key.is_empty() { None } else { Some((key.to_owned(), value.trim().to_owned())) }
}
