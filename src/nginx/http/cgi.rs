//! Translates what only FastCGI, uwsgi and SCGI have: their protocols and their parameters.

use crate::{
    config::{Cgi, OneOrMany, OrFalse, ParamName, Pool, Templates, UpstreamProtocol},
    nginx::{
        origin::{Located, set},
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
    },
};

/// Returns the protocol of the module `fastcgi`, `uwsgi` or `scgi`, and `None` for any other.
pub fn cgi_protocol(module: &str) -> Option<UpstreamProtocol> {
    match module {
        "fastcgi" => Some(UpstreamProtocol::Fastcgi),
        "uwsgi" => Some(UpstreamProtocol::Uwsgi),
        "scgi" => Some(UpstreamProtocol::Scgi),
        _ => None,
    }
}

/// Sets the keys of the pool that `pass` leads to, if it is for one of these protocols.
pub fn set_cgi_protocol(pool: &mut Located<Pool>, pass: &Directive, scope: &Scope<'_>) {
    let Some(protocol) = cgi_protocol(pass.name.trim_end_matches("_pass")) else { return };
    set!(pool.protocol = Some(protocol), pass.span);
    if protocol != UpstreamProtocol::Fastcgi || !scope.is_on("fastcgi_keep_conn") {
        set!(pool.keep_alive = Some(OrFalse(None)), pass.span);
    }
}

impl Translator {
    /// Returns a block's `cgi` setting. `module` is `fastcgi`, `uwsgi` or `scgi`.
    pub(super) fn cgi(&self, module: &str, context: TemplateContext<'_>) -> Cgi {
        let scope = context.scope;
        let mut cgi = Cgi { standard_params: Some(false), ..Cgi::default() };
        for param in scope.all(&format!("{module}_param")) {
            self.add_param(&mut cgi, param, context);
        }
        if module == "uwsgi" {
            let modifier = |name| self.bounded(scope.span_of(name), self.number(scope, name)?);
            cgi.modifier1 = modifier("uwsgi_modifier1");
            cgi.modifier2 = modifier("uwsgi_modifier2");
        }
        if module == "fastcgi" {
            let texts = scope.all("fastcgi_catch_stderr").iter();
            cgi.fail_on_stderr = texts.map(|directive| directive.arg(0).to_owned()).collect();
        }
        cgi
    }

    /// Adds one `fastcgi_param` or its like. As in nginx, a repeated name is sent several times.
    fn add_param(&self, cgi: &mut Cgi, param: &Directive, context: TemplateContext<'_>) {
        let Some(name) = self.parse::<ParamName>(param.span, param.arg(0)) else { return };
        match param.arg(2) {
            "" => {}
            "if_not_empty" if cgi.omit_empty.contains(&name) => {}
            "if_not_empty" => cgi.omit_empty.0.push(name.clone()),
            _ => self.error(
                param,
                "has an invalid parameter after the value, where only \"if_not_empty\" is allowed; put a value with spaces in quotes",
            ),
        }
        let value = self.template(param, param.arg(1), context);
        match cgi.params.0.iter_mut().find(|(existing, _)| *existing == name) {
            Some((_, Templates(OneOrMany(values)))) => values.push(value),
            None => cgi.params.0.push((name, value.into())),
        }
    }
}
