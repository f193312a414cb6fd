//! The resolver's configuration, merged from resolv.conf, the hosts file and `[resolver]`.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    rc::Rc,
    time::{Duration, Instant},
};

use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
};

use crate::config::{self, FilePath, HostName};

/// Holds the current [`DnsConfig`], and rebuilds it from the files when it is out of date.
#[derive(Default)]
pub struct DnsConfigCache {
    settings: config::Resolver,
    /// The config, and the time at which the files were read for it.
    cached: Option<(Rc<DnsConfig>, Instant)>,
    /// The last contents of the two files, which stay in use if a file cannot be read.
    resolv_conf: String,
    hosts: String,
}

/// The name servers, search domains and static hosts that a lookup uses.
pub struct DnsConfig {
    /// One client for each name server. With several servers in one client, hickory would stop at
    /// the first that answers with an error.
    pub clients: Vec<Result<TokioResolver, String>>,
    hosts: Rc<HashMap<String, Vec<IpAddr>>>,
    search: Vec<String>,
    ndots: usize,
}

impl DnsConfigCache {
    /// Uses `settings` from now on. Returns whether they differ from the previous ones.
    pub fn configure(&mut self, settings: &config::Resolver) -> bool {
        let changed = self.settings != *settings;
        if changed {
            *self = Self { settings: settings.clone(), ..Self::default() };
        }
        changed
    }

    /// Returns the config, after reading the files again if [`REREAD_INTERVAL`] has passed.
    pub fn current(&mut self) -> Rc<DnsConfig> {
        if let Some((dns, read_at)) = &self.cached
            && read_at.elapsed() <= REREAD_INTERVAL
        {
            return dns.clone();
        }
        reread(&mut self.resolv_conf, self.settings.resolv_conf.as_ref(), "/etc/resolv.conf");
        reread(&mut self.hosts, self.settings.hosts.as_ref(), "/etc/hosts");
        let dns = Rc::new(DnsConfig::new(&self.settings, &self.resolv_conf, &self.hosts));
        self.cached = Some((dns.clone(), Instant::now()));
        dns
    }
}

impl DnsConfig {
    /// Returns a config that queries only `servers`, with no hosts file and no search domains.
    pub fn with_servers(servers: Vec<config::NameServer>) -> Self {
        let settings = config::Resolver { servers: Some(servers), ..config::Resolver::default() };
        Self::new(&settings, "", "")
    }

    /// Returns a config that queries `servers`, and keeps the hosts file and the search domains.
    pub fn with_other_servers(&self, servers: &[config::NameServer]) -> Self {
        Self {
            clients: servers.iter().map(|server| client(server.0)).collect(),
            hosts: self.hosts.clone(),
            search: self.search.clone(),
            ndots: self.ndots,
        }
    }

    fn new(settings: &config::Resolver, resolv_conf: &str, hosts: &str) -> Self {
        // Like the C library, this skips the lines that it does not understand.
        let (conf, _) = resolv_conf::Config::parse_with_errors(resolv_conf.as_bytes());
        let mut servers: Vec<SocketAddr> = match &settings.servers {
            Some(servers) => servers.iter().map(|server| server.0).collect(),
            None => conf.nameservers.iter().map(|ip| (IpAddr::from(ip), DNS_PORT).into()).collect(),
        };
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        let search: Vec<_> = match &settings.search {
            Some(domains) => domains.iter().map(HostName::as_str).collect(),
            None => conf.get_last_search_or_domain().map(String::as_str).collect(),
        };
        Self {
            clients: servers.into_iter().map(client).collect(),
            hosts: Rc::new(parse_hosts(hosts)),
            search: search
                .into_iter()
                .map(|domain| domain.trim_matches('.').to_owned())
                .filter(|domain| !domain.is_empty())
                .collect(),
            ndots: settings.ndots.map_or(conf.ndots, config::Bounded::get) as usize,
        }
    }

    /// Returns the addresses that the hosts file has for `name`.
    pub fn in_hosts(&self, name: &HostName) -> Option<&[IpAddr]> {
        let name = name.as_str().trim_end_matches('.');
        match self.hosts.get(name) {
            Some(ips) => Some(ips),
            // `localhost` is always loopback (RFC 6761, section 6.3), even in a container image
            // that has no hosts file.
            None if name == "localhost" => Some(&[IpAddr::V4(Ipv4Addr::LOCALHOST)]),
            None => None,
        }
    }

    /// Returns the fully qualified names to try for `name`, in the order that `ndots` asks for.
    pub fn candidates(&self, name: &HostName) -> Vec<String> {
        let name = name.as_str();
        if name.ends_with('.') {
            return vec![name.to_owned()];
        }
        let mut names: Vec<_> =
            self.search.iter().map(|domain| format!("{name}.{domain}.")).collect();
        let index = if name.matches('.').count() >= self.ndots { 0 } else { names.len() };
        names.insert(index, format!("{name}."));
        names
    }
}

/// Builds a client that only sends queries to `server`. It has no cache, hosts file or retries.
fn client(server: SocketAddr) -> Result<TokioResolver, String> {
    let mut config = NameServerConfig::udp_and_tcp(server.ip());
    for connection in &mut config.connections {
        connection.port = server.port();
    }
    let config = ResolverConfig::from_name_servers(vec![config]);
    let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    // Names are queried when their TTL expires, so a cache could only delay a change.
    options.cache_size = 0;
    options.use_hosts_file = ResolveHosts::Never;
    options.timeout = QUERY_TIMEOUT;
    options.attempts = 0;
    builder.build().map_err(|error| error.to_string())
}

pub fn parse_hosts(text: &str) -> HashMap<String, Vec<IpAddr>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for line in text.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(Ok(ip)) = words.next().map(str::parse::<IpAddr>) else { continue };
        for name in words {
            hosts.entry(name.trim_end_matches('.').to_ascii_lowercase()).or_default().push(ip);
        }
    }
    hosts
}

/// Reads the file at `path`, or else at `default`, into `text`. A missing file counts as empty. Any
/// other error, such as a lack of file descriptors, leaves `text` unchanged.
fn reread(text: &mut String, path: Option<&FilePath>, default: &str) {
    let path = path.map_or(Path::new(default), FilePath::as_path);
    // Without `O_NONBLOCK`, a FIFO at this path would block the control thread.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let mut bytes = Vec::new();
    let result = file.and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes));
    if result.is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
        return;
    }
    if bytes.len() as u64 == MAX_FILE_SIZE {
        // The limit may have cut the last name short, and what is left could be another valid name.
        bytes.truncate(bytes.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0));
    }
    *text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace('\r', "\n");
}

const DNS_PORT: u16 = 53;

/// How long one name server gets to answer. Each dead server delays a lookup by this much before
/// the next one is tried.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// The files are read at most this often, however many names are looked up.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);

/// Bounds the memory for a file, and the time for which reading it blocks the control thread. The
/// rest of a larger file is ignored.
const MAX_FILE_SIZE: u64 = 16 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> HostName {
        HostName::parse(text).unwrap()
    }

    #[test]
    fn search_domains_come_first_for_a_name_with_fewer_dots_than_ndots() {
        let conf = "nonsense\nsearch ns.svc svc. .\noptions ndots:2 unheard-of\n";
        let dns = DnsConfig::new(&config::Resolver::default(), conf, "");
        assert_eq!(dns.candidates(&name("a.b")), ["a.b.ns.svc.", "a.b.svc.", "a.b."]);
        assert_eq!(dns.candidates(&name("a.b.c")), ["a.b.c.", "a.b.c.ns.svc.", "a.b.c.svc."]);
        assert_eq!(dns.candidates(&name("a.")), ["a."]);
    }

    #[test]
    fn an_unreadable_file_keeps_its_last_contents_and_a_missing_file_is_empty() {
        let directory = tempfile::tempdir().unwrap();
        let mut text = "before".to_owned();
        reread(&mut text, None, directory.path().to_str().unwrap());
        assert_eq!(text, "before");
        reread(&mut text, None, directory.path().join("missing").to_str().unwrap());
        assert_eq!(text, "");
    }

    #[test]
    fn a_name_that_the_size_limit_cuts_is_not_mistaken_for_a_shorter_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut text = String::new();
        let read = "\n192.0.2.1 whole app";
        let comment = "#".repeat(usize::try_from(MAX_FILE_SIZE).unwrap() - read.len());
        std::fs::write(&file, comment + read + "-old").unwrap();
        reread(&mut text, None, file.path().to_str().unwrap());
        assert_eq!(parse_hosts(&text).into_keys().collect::<Vec<_>>(), ["whole"]);
    }

    #[test]
    fn cr_lf_and_crlf_all_end_a_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut text = String::new();
        std::fs::write(&file, "\u{feff}192.0.2.1 a\r192.0.2.2 b\r\n192.0.2.3 c").unwrap();
        reread(&mut text, None, file.path().to_str().unwrap());
        let hosts = parse_hosts(&text);
        assert_eq!(
            ["a", "b", "c"].map(|name| hosts[name][0].to_string()),
            ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
        );
    }

    #[test]
    fn a_name_has_the_addresses_of_all_its_lines_in_the_hosts_file() {
        let hosts = "192.0.2.1\tApp other # gone\n# 192.0.2.9 app\nbad app\n 2001:db8::1 app.";
        let dns = DnsConfig::new(&config::Resolver::default(), "", hosts);
        let found = |text| dns.in_hosts(&name(text)).map(|ips| format!("{ips:?}"));
        assert_eq!(found("app").unwrap(), "[192.0.2.1, 2001:db8::1]");
        assert_eq!((found("gone"), found("localhost").unwrap()), (None, "[127.0.0.1]".to_owned()));
    }
}
