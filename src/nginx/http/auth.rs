//! Translates a block's access control: the real IP, limits, `allow` and `deny`, `auth_basic`,
//! `auth_request` and `satisfy`.

use std::sync::Arc;

use crate::{
    config::{
        AuthRequest, BasicAuth, Condition, ConfigDuration, Network, Networks, OneOrMany, OrFalse,
        OrderedMap, Predicate, RealIp, Require, Rules, Shorthand, Template,
    },
    nginx::{
        access::AccessRules,
        listen::Port,
        location_match::encode_path,
        networks::{ALL_NETWORKS, all_networks, complement, network_list},
        origin::{Located, set},
        scope::{ALLOW_OR_DENY, Scope, Subsystem},
        template::{TemplateContext, escape_dollars},
        translator::Translator,
    },
};

impl Translator {
    /// Adds the settings that decide whether a request may be served.
    pub(super) fn access_settings(
        &self,
        context: TemplateContext<'_>,
        port: &Port<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        set!(
            settings.real_ip = Some(OrFalse(self.real_ip(scope, port).map(Arc::new))),
            scope.span_of("set_real_ip_from")
        );
        let limit = scope.get("limit_req").or(scope.get("limit_conn"));
        let span = limit.map_or(scope.span(), |limit| limit.span);
        set!(settings.limits = Some(OneOrMany(self.limits(context))), span);

        let mut basic_auth = self.basic_auth(context);
        let mut auth_request = self.auth_request(context);
        let has_satisfy_any = scope.value("satisfy") == Some("any");
        let mut is_any_enough = has_satisfy_any && (basic_auth.is_some() || auth_request.is_some());
        // The lists may be long, so they are worked out only where they can differ from the
        // inherited ones.
        if scope.block.name == "server"
            || has_satisfy_any
            || scope.has_own(ALLOW_OR_DENY)
            || scope.has_own("satisfy")
        {
            let rules = self.access_rules(scope, port);
            let allows_everyone =
                rules.is_allowed_by_default == Some(true) && rules.denied.is_empty();
            if is_any_enough && allows_everyone {
                basic_auth = None;
                auth_request = None;
                is_any_enough = false;
            }
            let (allow, deny) = if is_any_enough {
                (exempt_from_auth(&rules), Networks::default())
            } else {
                rules.to_lists()
            };
            set!(settings.allow = Some(allow), scope.span_of(ALLOW_OR_DENY));
            set!(settings.deny = Some(deny), scope.span_of(ALLOW_OR_DENY));
            settings.origin.add_access_rules(scope.all(ALLOW_OR_DENY).iter().copied());
        }
        set!(
            settings.basic_auth = Some(OrFalse(basic_auth.map(Shorthand).map(Arc::new))),
            scope.span_of("auth_basic_user_file")
        );
        set!(
            settings.auth_request = Some(OrFalse(auth_request.map(Shorthand).map(Arc::new))),
            scope.span_of("auth_request")
        );
        let delay = ConfigDuration::clamped(self.time(scope, "auth_delay", 0));
        set!(settings.auth_delay = Some(delay), scope.span_of("auth_delay"));
        let require = if is_any_enough { Require::Any } else { Require::All };
        set!(settings.require = Some(require), scope.span_of("satisfy"));
    }

    /// Translates `set_real_ip_from` and `real_ip_header`. Returns `None` if no proxy is trusted.
    fn real_ip(&self, scope: &Scope<'_>, port: &Port<'_>) -> Option<RealIp> {
        let trusted = self.trusted_proxies(scope, port);
        if trusted.is_empty() {
            return None;
        }
        let header = scope.value("real_ip_header").unwrap_or("X-Real-IP");
        // nginx reads every line of a repeated header only for `X-Forwarded-For`, spelt in exactly
        // that case.
        let reads_first_line = !["X-Forwarded-For", "proxy_protocol"].contains(&header);
        Some(RealIp {
            from: network_list(&trusted),
            header: self.parse(scope.span_of("real_ip_header"), header),
            recursive: Some(scope.is_on("real_ip_recursive")),
            first_line: reads_first_line,
        })
    }

    fn basic_auth(&self, context: TemplateContext<'_>) -> Option<BasicAuth> {
        let auth = context.scope.get_unless_off("auth_basic")?;
        let file = self.require(
            context.scope.get("auth_basic_user_file"),
            auth,
            "`auth_basic_user_file`; without one, nginx lets everyone in",
        )?;
        let path = file.arg(0);
        if path.contains('$') {
            self.invalid_value(file, path, "a path without variables");
            return None;
        }
        let realm = self.template(auth, auth.arg(0), context);
        // A realm with variables turns authentication off for a request when it expands to `off`.
        let is_off =
            Condition::Value(realm.clone(), Predicate::Equals(Template::literal("off").into()));
        Some(BasicAuth {
            file: self.parse(file.span, &self.relative_to_config(path))?,
            realm: Some(realm),
            unless: auth.arg(0).contains('$').then_some(is_off),
        })
    }

    fn auth_request(&self, context: TemplateContext<'_>) -> Option<AuthRequest> {
        let auth = context.scope.get_unless_off("auth_request")?;
        let path = auth.arg(0);
        if !path.starts_with('/') {
            self.error(auth, "needs a path that begins with `/`");
            return None;
        }
        let mut assignments = Vec::new();
        for set in context.scope.all("auth_request_set") {
            let translated_name =
                |name| self.variables.borrow().translated_name(Subsystem::Http, name);
            if let Some(name) =
                self.parse_arg(set, set.arg(0), translated_name, "a variable that is not built in")
                && let Some(name) = self.parse(set.span, &name)
            {
                assignments.push((name, self.template(set, set.arg(1), context)));
            }
        }
        Some(AuthRequest {
            // nginx takes the whole argument as a decoded path, so a `?` in it does not begin a
            // query.
            to: self.parse(auth.span, &escape_dollars(&encode_path(path)))?,
            set: OrderedMap::keeping_last(assignments),
            share_variables: true,
        })
    }
}

/// Returns the `allow` list for `satisfy any`: the clients that need not authenticate.
///
/// There is no `deny` list in that case, because a client that `deny` matches may still
/// authenticate.
fn exempt_from_auth(rules: &AccessRules) -> Networks {
    let allow = match rules.is_allowed_by_default {
        Some(true) => network_list(&complement(&rules.denied)),
        Some(false) | None => network_list(&rules.allowed),
    };
    // `inherit` leaves out a list that equals the default, and without `allow` nobody is exempt.
    // The same networks in reverse order do not compare equal, and so are written.
    if allow == all_networks() {
        ALL_NETWORKS.into_iter().rev().map(Network).collect()
    } else {
        allow
    }
}
