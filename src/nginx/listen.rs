//! Translates `listen`, and works out which servers share a listener.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use super::{
    diagnostic::{Span, quote},
    networks::all_networks,
    origin::Located,
    scope::{Scope, Subsystem},
    syntax::Directive,
    translator::Translator,
    values::{parse_size, split_parameter, tcp_keepalive},
};
use crate::config::{Listen, ListenAddress, Listener, Protocol, Size, TcpKeepalive, UnixClient};

/// A listening address with all the servers on it. It becomes one listener.
pub struct Port<'a> {
    pub listen: Listen,
    /// The first `listen` directive for this address.
    pub span: Span,
    pub options: ListenOptions,
    /// The servers on the port. There is always at least one.
    pub bindings: Vec<Binding<'a>>,
}

/// The parameters of `listen`. One that any server gives applies to all servers on the port.
#[derive(Clone, Copy, Default, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "they are nginx's own flags")]
pub struct ListenOptions {
    /// `udp` in `stream`, and `quic` in `http`.
    pub udp: bool,
    pub ssl: bool,
    pub http2: bool,
    pub proxy_protocol: bool,
    tcp_keepalive: Option<TcpKeepalive>,
    /// `rcvbuf` and `sndbuf`, which apply only to UDP.
    receive_buffer: Option<Size>,
    send_buffer: Option<Size>,
}

/// One server's use of a port.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub server: &'a Scope<'a>,
    /// The specific address that the server listens on, if it shares a wildcard socket with other
    /// servers.
    pub address: Option<IpAddr>,
    /// Whether it is the default server for its address.
    pub is_default: bool,
}

/// The index of each port in a list, by whether it is UDP and by its address.
type PortIndices = HashMap<(bool, Listen), usize>;

impl<'a> Port<'a> {
    pub fn is_unix(&self) -> bool {
        matches!(self.listen.first, ListenAddress::Unix(_))
    }

    /// Returns the server whose settings apply until a request has named a host.
    pub fn default_server(&self) -> &'a Scope<'a> {
        let is_default = |binding: &&Binding<'_>| binding.is_default && binding.address.is_none();
        self.bindings.iter().find(is_default).unwrap_or(&self.bindings[0]).server
    }

    /// Returns the default server of the address that `binding` listens on.
    pub fn default_server_for(&self, binding: &Binding<'a>) -> &'a Scope<'a> {
        let is_default =
            |other: &&Binding<'_>| other.is_default && other.address == binding.address;
        self.bindings.iter().find(is_default).unwrap_or(binding).server
    }

    /// Returns the address that `binding` listens on, for a message.
    pub fn describe_address(&self, binding: &Binding<'_>) -> String {
        match binding.address {
            Some(ip) => self.listen_on(ip).to_string(),
            None => self.listen.to_string(),
        }
    }

    /// Returns a listener with the keys that come from `listen` alone.
    pub fn listener(&self, protocol: Protocol) -> Located<Listener> {
        let value = Listener {
            protocol,
            listen: self.listen.clone().into(),
            proxy_protocol_from: self.options.proxy_protocol.then(all_networks),
            unix_client: self.is_unix().then_some(UnixClient::Unix),
            receive_buffer: self.options.receive_buffer,
            send_buffer: self.options.send_buffer,
            tcp_keepalive: self.options.tcp_keepalive,
            ..Listener::default()
        };
        Located { value, origin: self.span.into() }
    }

    /// Returns `None` unless the port is bound to an address of one IP family.
    fn ip(&self) -> Option<IpAddr> {
        if let ListenAddress::Ip(address) = self.listen.first { Some(address.ip()) } else { None }
    }

    /// Returns the same port numbers on the address `ip`.
    fn listen_on(&self, ip: IpAddr) -> Listen {
        self.listen.with_address(ListenAddress::Ip((ip, self.listen.first.port()).into()))
    }

    /// Returns the same port numbers on all addresses of both IPv4 and IPv6.
    fn listen_dual_stack(&self) -> Listen {
        self.listen.with_address(ListenAddress::AllAddresses(self.listen.first.port()))
    }

    fn has_same_servers_and_options(&self, other: &Self) -> bool {
        let identity = |binding: &Binding<'a>| {
            (std::ptr::from_ref(binding.server), binding.address, binding.is_default)
        };
        self.options == other.options
            && self.bindings.iter().map(identity).eq(other.bindings.iter().map(identity))
    }
}

impl ListenOptions {
    /// Adds the options of a later `listen` for the same address. Where both give a value, the
    /// earlier one wins.
    fn merge(&mut self, later: Self) {
        self.ssl |= later.ssl;
        self.http2 |= later.http2;
        self.proxy_protocol |= later.proxy_protocol;
        self.tcp_keepalive = self.tcp_keepalive.or(later.tcp_keepalive);
        self.receive_buffer = self.receive_buffer.or(later.receive_buffer);
        self.send_buffer = self.send_buffer.or(later.send_buffer);
    }
}

impl Translator {
    /// Groups `servers` by the sockets that they listen on.
    pub fn ports<'a>(&self, subsystem: Subsystem, servers: &'a [Scope<'a>]) -> Vec<Port<'a>> {
        let mut ports = Vec::new();
        let mut indices = PortIndices::new();
        for server in servers {
            let implicit = Directive { span: server.span(), ..Directive::implicit("listen", "80") };
            let directives = match server.own("listen") {
                [] if subsystem == Subsystem::Http => vec![&implicit],
                [] => {
                    self.error_in(
                        server.block,
                        "no \"listen\" is defined for this server; add one",
                    );
                    continue;
                }
                directives => directives.to_vec(),
            };
            for directive in directives {
                let Some(listen) = self.listen_address(directive) else { continue };
                let options = self.listen_options(directive, subsystem);
                let index = *indices.entry((options.udp, listen.clone())).or_insert(ports.len());
                if index == ports.len() {
                    ports.push(Port {
                        listen,
                        span: directive.span,
                        options,
                        bindings: Vec::new(),
                    });
                } else {
                    ports[index].options.merge(options);
                }
                self.bind_server(&mut ports[index], server, directive);
            }
        }
        // Without `default_server`, the first server is the default.
        for port in &mut ports {
            if !port.bindings.iter().any(|binding| binding.is_default) {
                port.bindings[0].is_default = true;
            }
        }

        // A port that is merged into another leaves `None` behind, so that the indices stay valid.
        let mut ports: Vec<_> = ports.into_iter().map(Some).collect();
        self.merge_into_wildcards(&mut ports, &indices);
        merge_dual_stack(&mut ports, &indices);
        ports.into_iter().flatten().collect()
    }

    /// Warns of each directive among `names` whose value differs from that in the default server of
    /// `port`.
    pub fn warn_of_port_settings(&self, port: &Port<'_>, names: &[&str]) {
        let default = port.default_server();
        let check = |directive: &Directive| {
            let name = directive.name.as_str();
            if names.contains(&name)
                && default.get(name).is_none_or(|used| used.args != directive.args)
            {
                self.warn(directive, "has no effect here: the value in the port's default server applies to the whole port");
            }
        };
        for binding in &port.bindings {
            binding.server.block.walk(&mut |directive| check(directive));
            // A server can also inherit a value that the default server overrides.
            for inherited in names.iter().filter_map(|name| binding.server.get(name)) {
                check(inherited);
            }
        }
    }

    fn bind_server<'a>(&self, port: &mut Port<'a>, server: &'a Scope<'a>, listen: &Directive) {
        let mut parameters = listen.args[1..].iter().map(|parameter| split_parameter(parameter));
        let is_default =
            parameters.any(|parameter| matches!(parameter, ("default_server" | "default", "")));
        if is_default && let Some(first) = port.bindings.iter().find(|other| other.is_default) {
            let message = format!(
                "a duplicate default server for {}; remove `default_server` here, or from the server at {}",
                port.listen,
                self.describe_line(first.server.span(), listen.span),
            );
            self.error_in(listen, message);
        }
        port.bindings.push(Binding { server, address: None, is_default });
    }

    /// Moves the servers of each specific address to the wildcard socket of the same port number,
    /// as nginx does.
    fn merge_into_wildcards(&self, ports: &mut [Option<Port<'_>>], indices: &PortIndices) {
        for index in 0..ports.len() {
            let Some(port) = &ports[index] else { continue };
            let Some(ip) = port.ip().filter(|ip| !ip.is_unspecified()) else { continue };
            let any = if ip.is_ipv4() { ANY_IPV4 } else { ANY_IPV6 };
            let find = |listen| indices.get(&(port.options.udp, listen));
            let Some(&wildcard) = find(port.listen_on(any)).or(find(port.listen_dual_stack()))
            else {
                continue;
            };
            let Some(port) = ports[index].take() else { continue };
            let Some(wildcard) = &mut ports[wildcard] else { continue };
            if wildcard.options.ssl != port.options.ssl
                || wildcard.options.proxy_protocol != port.options.proxy_protocol
            {
                let message = format!(
                    "{} shares its socket with {}, but differs in `ssl` or `proxy_protocol`; give both the same parameters",
                    port.listen, wildcard.listen
                );
                self.error_at(port.span, message);
            }
            for binding in port.bindings {
                wildcard.bindings.push(Binding { address: Some(ip), ..binding });
            }
        }
    }

    /// Parses the first argument of `listen`.
    fn listen_address(&self, listen: &Directive) -> Option<Listen> {
        let parse = |text: &str| {
            let is_port_only = text.starts_with(|first: char| first.is_ascii_digit())
                && !text.contains(['.', ':']);
            let (host, port) = match text.rsplit_once(':') {
                _ if is_port_only => ("*", text),
                Some(host_and_port) if !text.ends_with(']') => host_and_port,
                _ => (text, "80"),
            };
            let host = match host {
                "*" | "" => "0.0.0.0",
                // To evenkeel, an empty host means both IPv4 and IPv6.
                "[::]" if listen.has_arg("ipv6only=off") => "",
                _ => host,
            };
            Listen::try_from(format!("{host}:{port}")).ok()
        };
        let expected = "a port, an IP address or `localhost` with an optional port, or `unix:` and an absolute path";
        self.parse_arg(listen, listen.arg(0), parse, expected)
    }

    /// Parses the other arguments of `listen`.
    fn listen_options(&self, listen: &Directive, subsystem: Subsystem) -> ListenOptions {
        let mut options = ListenOptions::default();
        let is_udp = listen.has_arg("udp") || listen.has_arg("quic");
        let buffer_size = |text| {
            self.parse_arg(listen, text, parse_size, "a size, such as 256k").map(Size::clamped)
        };
        let ignore = |name, consequence: &str| {
            let name = quote(name);
            self.warn(listen, format!("has {name}, which has no effect: {consequence}"));
        };
        for parameter in &listen.args[1..] {
            let (name, value) = split_parameter(parameter);
            match (name, value) {
                ("default_server" | "default", "") | ("ipv6only" | "reuseport" | "bind", _) => {}
                ("ssl", "") => options.ssl = true,
                ("http2", "") if subsystem == Subsystem::Http => options.http2 = true,
                ("udp", "") if subsystem == Subsystem::Stream => options.udp = true,
                ("proxy_protocol", "") => options.proxy_protocol = true,
                ("so_keepalive", _) => options.tcp_keepalive = tcp_keepalive(value),
                ("rcvbuf", _) if is_udp => options.receive_buffer = buffer_size(value),
                ("sndbuf", _) if is_udp => options.send_buffer = buffer_size(value),
                ("rcvbuf" | "sndbuf", _) => ignore(name, "the kernel sizes a TCP socket's buffers"),
                ("backlog", _) => ignore(name, "the queue is as long as net.core.somaxconn allows"),
                ("fastopen", _) => ignore(name, "clients cannot use TCP Fast Open"),
                ("multipath", "") => ignore(name, "clients fall back to ordinary TCP"),
                ("deferred", "") => {
                    self.info(listen, "has \"deferred\", which is tuning and has no effect");
                }
                ("quic", "") if subsystem == Subsystem::Http => options.udp = true,
                _ => self.invalid_parameter(listen, parameter),
            }
        }
        if options.udp && subsystem == Subsystem::Http {
            for name in NOT_WITH_QUIC {
                if listen.args.iter().any(|parameter| split_parameter(parameter).0 == name) {
                    self.error(listen, format!("has \"{name}\", which is incompatible with \"quic\"; give TCP a `listen` of its own"));
                }
            }
            // QUIC always has TLS.
            options.ssl = true;
        }
        options
    }
}

/// Merges `0.0.0.0:N` and `[::]:N` into one dual-stack listener, if they have the same servers and
/// options.
fn merge_dual_stack(ports: &mut [Option<Port<'_>>], indices: &PortIndices) {
    for index in 0..ports.len() {
        if let Some(ipv4) = &ports[index]
            && ipv4.ip() == Some(ANY_IPV4)
            && let Some(&ipv6_index) = indices.get(&(ipv4.options.udp, ipv4.listen_on(ANY_IPV6)))
            && let Some(ipv6) = &ports[ipv6_index]
            && ipv6.has_same_servers_and_options(ipv4)
        {
            ports[ipv6_index] = None;
            if let Some(port) = &mut ports[index] {
                port.listen = port.listen_dual_stack();
            }
        }
    }
}

/// The parameters that nginx refuses beside `quic`.
const NOT_WITH_QUIC: [&str; 8] = [
    "ssl",
    "http2",
    "proxy_protocol",
    "backlog",
    "deferred",
    "fastopen",
    "multipath",
    "so_keepalive",
];

const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
