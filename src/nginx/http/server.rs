//! Turns each port of the `http` block into a listener, and each `server` on it into a site.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use super::{
    inherit::ConfigNode,
    listener::{invalid_headers, port_rules},
};
use crate::{
    config::{HostPattern, OneOrMany, Rules, Site, SourceAddress},
    nginx::{
        diagnostic::{Span, quote},
        listen::{Binding, Port},
        origin::{Located, set},
        scope::{Scope, Subsystem},
        server_name::primary_name,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::parse_time,
    },
};

/// The names that the servers of one port have so far, by address and name, each with the span of
/// its server.
type TakenNames = HashMap<(Option<IpAddr>, String), Span>;

impl Translator {
    /// Adds the listeners of an `http` block to the output.
    pub fn http(&self, block: &Directive) {
        let scope = Scope::new(block, None);
        let context = TemplateContext::new(Subsystem::Http, &scope);
        self.define_maps(context);
        self.define_limit_zones(context);
        self.check_cache_paths(block);
        self.define_acme_issuers(&scope);
        self.define_otel_exporter(&scope);
        let servers = scope.servers();
        let longest_connect_timeout = longest_connect_timeout(block);
        for port in self.ports(Subsystem::Http, &servers) {
            if self.has_http3_off(&port) {
                continue;
            }
            if !port.options.udp {
                self.pools.borrow_mut().http_listens.push(port.listen.clone());
            }
            let mut taken = TakenNames::new();
            let mut sites = Vec::with_capacity(port.bindings.len());
            let tls = self.port_tls(&port, Subsystem::Http);
            let table = self.http_listener(&port, &tls, longest_connect_timeout);
            for (index, binding) in port.bindings.iter().enumerate() {
                let Some(mut site) = self.site(binding, &port, &mut taken) else { continue };
                let site_table = &mut site.table;
                set!(
                    site_table.tls = tls.of_site(index),
                    binding.server.span_of("ssl_certificate")
                );
                // The listener has no value if its servers differ.
                if table.value.drop_odd_headers.is_none() {
                    site.table.value.drop_odd_headers = Some(invalid_headers(binding.server));
                }
                sites.push(site);
            }
            // An error that has no request yet goes to the log of the default server.
            let mut inheritable = Located::<Rules>::default();
            self.error_log_setting(port.default_server(), &mut inheritable);
            self.trace_setting(
                TemplateContext::new(Subsystem::Http, port.default_server()),
                &mut inheritable,
            );
            let inheritable =
                Located { value: Arc::new(inheritable.value), origin: inheritable.origin };
            let listener = ConfigNode::new(table, port_rules(&port), inheritable, sites);
            listener.add_to(&mut self.output.borrow_mut());
        }
    }

    /// Translates one server on `port`. Returns `None` if no request on that port can reach it.
    fn site(
        &self,
        binding: &Binding<'_>,
        port: &Port<'_>,
        taken: &mut TakenNames,
    ) -> Option<ConfigNode<Site>> {
        let server = binding.server;
        let span = server.span_of("server_name");
        let hosts = self.unclaimed_names(binding, port, taken);
        if hosts.is_empty() && !binding.is_default {
            let message = format!(
                "this server is left out on {}: it is not the default server there, and has no `server_name` of its own",
                port.describe_address(binding)
            );
            self.warn_at(server.span(), message);
            return None;
        }

        let mut site = Located::<Site>::new(server.span());
        // `name` is the value of `$server_name`, and defaults to the first host.
        let name = primary_name(server);
        if name != hosts.first().map(ToString::to_string).unwrap_or_default() {
            set!(site.name = Some(name), span);
        }
        // A site without hosts is the default anyway.
        set!(site.default = binding.is_default && !hosts.is_empty(), span);
        set!(site.host = OneOrMany(hosts), span);
        set!(site.address = binding.address.map(SourceAddress), span);

        Some(self.block_node(site, server, port))
    }

    /// Returns those of a server's names that no earlier server on its address has, and adds them
    /// to `taken`.
    fn unclaimed_names(
        &self,
        binding: &Binding<'_>,
        port: &Port<'_>,
        taken: &mut TakenNames,
    ) -> Vec<HostPattern> {
        let server = binding.server;
        let mut unclaimed = Vec::new();
        for name in self.server_names(server, Subsystem::Http) {
            let text = name.to_string();
            let key = (binding.address, text.clone());
            if let Some(&owner) = taken.get(&key) {
                // By convention, `_` is the name of a server that needs none.
                if let Some(directive) = server.get("server_name")
                    && text != "_"
                {
                    let message = format!(
                        "duplicate server name {} on {}; the server at {} is used",
                        quote(&text),
                        port.describe_address(binding),
                        self.describe_line(owner, directive.span),
                    );
                    self.warn_at(directive.span, message);
                }
                continue;
            }
            taken.insert(key, server.span());
            // The default server gets the requests for these two names without listing them.
            let is_placeholder = text.is_empty() || text == "_";
            if !(binding.is_default && is_placeholder) {
                unclaimed.push(name);
            }
        }
        unclaimed
    }
}

/// Returns the longest connect timeout anywhere in `http`, or nginx's default of 60 s if that is
/// longer.
fn longest_connect_timeout(http: &Directive) -> Duration {
    let mut longest = Duration::from_secs(60);
    http.walk(&mut |directive| {
        if directive.name.ends_with("_connect_timeout")
            && let Some(timeout) = parse_time(directive.arg(0))
        {
            longest = longest.max(timeout);
        }
    });
    longest
}
