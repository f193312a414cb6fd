//! Checks `[pool.NAME.health]` and `[pool.NAME.passive]`.

use super::{
    Validator,
    key_scope::{HEALTH_KEYS, out_of_scope},
    pools::has_unix_upstream,
};
use crate::config::{
    Check, CheckStep, Health, KeyPath, Passive, Pool, Statuses, TlsSetting, problem::alternatives,
};

impl Validator<'_> {
    /// `check` is the kind of check that the pool gets, whether it is set or a default.
    pub(super) fn active_health(&mut self, path: &KeyPath, pool: &Pool, check: Check) {
        let health = &pool.health;
        for key in out_of_scope(HEALTH_KEYS, health, check) {
            let needed = alternatives(key.scope.iter().map(|check| format!("check = \"{check}\"")));
            let message =
                format!("`{}` needs {needed}, but this pool's check is \"{check}\"", key.name);
            self.reject(path.key(key.name), message);
        }
        if check == Check::Udp && health.send.is_none() {
            self.reject(
                path.clone(),
                "a udp check needs `send`: a datagram that the upstream answers",
            );
        }
        if health.mandatory && check == Check::None {
            self.reject(
                path.key("mandatory"),
                "`mandatory` needs a check to wait for, but this pool's check is \"none\"; \
                 set `check`",
            );
        }
        self.check_steps(&path.key("steps"), health);
        if health.accept_codes.as_ref().is_some_and(Vec::is_empty) {
            self.reject(
                path.key("accept_codes"),
                "expected at least one response code, such as \"NOERROR\"",
            );
        }
        if health.expect_status.as_ref().is_some_and(Statuses::is_empty) {
            self.reject(
                path.key("expect_status"),
                "expected at least one status, such as 200 or \"2xx\"",
            );
        }
        if health.proxy_protocol == Some(true) && pool.proxy_protocol.is_none() {
            self.reject(
                path.key("proxy_protocol"),
                "`health.proxy_protocol` needs the pool's own `proxy_protocol`, \
                 which gives the version",
            );
        }
        if has_unix_upstream(pool) {
            if health.port.is_some() {
                self.reject(
                    path.key("port"),
                    "an upstream is a Unix socket, which has no ports; remove `port`",
                );
            }
            if matches!(check, Check::Udp | Check::Ntp) {
                let message = format!(
                    "the \"{check}\" check sends datagrams, which cannot go to an upstream \
                     that is a Unix socket; choose another `check`"
                );
                self.reject(path.key("check"), message);
            }
        }
        // `tls = true` takes the pool's TLS settings, which have been checked already.
        let uses_pool_tls = health.tls == Some(TlsSetting::On) && pool.tls().is_some();
        if !uses_pool_tls {
            self.upstream_tls(&path.key("tls"), health.tls.as_ref(), pool);
        }
    }

    fn check_steps(&mut self, path: &KeyPath, health: &Health) {
        let Some(steps) = &health.steps else { return };
        if health.send.is_some() || health.expect.is_some() {
            self.reject(
                path.clone(),
                "a check takes `steps`, or `send` and `expect`, not both; move those into a step",
            );
        }
        if !(1..=MAX_CHECK_STEPS).contains(&steps.len()) {
            self.reject(path.clone(), format!("expected 1 to {MAX_CHECK_STEPS} steps"));
        }
        if let Some(index) = steps.iter().position(|step| *step == CheckStep::default()) {
            self.reject(path.index(index), "a step needs `send`, `expect` or both");
        }
        let expects_nothing =
            |step: &CheckStep| step.expect.as_ref().is_some_and(|data| data.0.is_empty());
        if let Some(index) = steps.iter().position(expects_nothing) {
            let message = "an empty `expect` would match any server; write the text to wait for";
            self.reject(path.index(index).key("expect"), message);
        }
    }

    pub(super) fn passive_health(&mut self, path: &KeyPath, passive: &Passive) {
        if passive.max_eject_for.is_some_and(|max| max.get() < passive.eject_for()) {
            self.reject(
                path.key("max_eject_for"),
                "`max_eject_for` is shorter than `eject_for`, which is 10s by default; \
                 raise the first or lower the second",
            );
        }
    }
}

/// Bounds the work that one check causes on the control thread. A login and a query take under ten
/// steps.
const MAX_CHECK_STEPS: usize = 32;
