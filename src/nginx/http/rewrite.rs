//! Translates nginx's rewrite module into steps: `set`, `rewrite`, `return`, `break` and `if`.
//! `limit_except` becomes a step too.

use http::StatusCode;

use super::{
    block::{ActionUse, BlockSettings},
    inherit::overrides,
};
use crate::{
    config::{
        AfterStep, BodyEscape, BodyType, Builtin, Condition, FileKind, KeyPath, Predicate,
        Redirect, Respond, Rules, Shorthand, Status, Step, Template,
    },
    nginx::{
        listen::Port,
        origin::{Located, Origin, set},
        regex::Case,
        scope::{Scope, Subsystem},
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::parse_number,
    },
};

/// The test of an `if`, and which of its results runs the block.
enum IfCondition {
    Holds(Condition),
    Fails(Condition),
}

impl Translator {
    /// Returns the steps of a server or a location, in the order in which nginx runs them. `block`
    /// has its settings.
    pub(super) fn steps(
        &self,
        scope: &Scope<'_>,
        port: &Port<'_>,
        block: &BlockSettings,
    ) -> Vec<Located<Step>> {
        let context = TemplateContext::new(Subsystem::Http, scope);
        let variables = self.block_variables_step(context);
        let mut steps = Vec::from_iter(variables.map(|step| Located::at(scope.span(), step)));
        for limit_except in scope.own("limit_except") {
            steps.push(self.limit_except(&Scope::new(limit_except, Some(scope)), port, block));
        }
        let mut has_earlier_overrides = false;
        for directive in scope.block.children() {
            if directive.name != "if" {
                steps.extend(self.simple_step(directive, context));
                continue;
            }
            let inner = Scope::new(directive, Some(scope));
            let mut apply = None;
            if scope.block.name == "location" {
                // Only the settings of the last true `if` apply, so one that changes nothing still
                // undoes an earlier one.
                let overrides = self.nested_overrides(&inner, port, block);
                has_earlier_overrides |= overrides.value != Rules::default();
                apply = has_earlier_overrides.then_some(overrides);
            }
            steps.push(self.if_step(&inner, apply, context));
        }
        steps
    }

    /// Translates the `if` block of `inner`. `apply` has the settings that it overrides, and
    /// `context` is that of the enclosing block.
    fn if_step(
        &self,
        inner: &Scope<'_>,
        apply: Option<Located<Rules>>,
        context: TemplateContext<'_>,
    ) -> Located<Step> {
        let inner_context = TemplateContext::new(Subsystem::Http, inner);
        let children = inner.block.children().iter();
        let mut body: Vec<_> =
            children.filter_map(|child| self.simple_step(child, inner_context)).collect();
        // A single step is merged into the `if`, unless its regex would then become a condition for
        // `apply` too.
        let mut step = match &body[..] {
            [only] if apply.is_none() || only.value.regex.is_none() => body.remove(0),
            _ => {
                let mut step = Located::<Step>::new(inner.span());
                step.value.steps = step.origin.nest_steps(body);
                step
            }
        };
        step.value.apply =
            apply.map(|rules| Box::new(step.origin.nest(KeyPath::of("apply"), rules)));
        match self.if_condition(inner.block, context) {
            Some(IfCondition::Holds(condition)) => set!(step.r#if = Some(condition), inner.span()),
            Some(IfCondition::Fails(condition)) => {
                set!(step.unless = Some(condition), inner.span())
            }
            None => step.value.apply = None,
        }
        step
    }

    /// Returns the action and the settings of an `if` or a `limit_except`, as far as they differ
    /// from its `location`.
    fn nested_overrides(
        &self,
        inner: &Scope<'_>,
        port: &Port<'_>,
        location: &BlockSettings,
    ) -> Located<Rules> {
        // `limit_except` skips the location's `return`, so it needs an action even if the location
        // has none.
        let may_have_action = !location.action.is_empty() || inner.block.name == "limit_except";
        let action_use =
            if may_have_action { ActionUse::of(inner.block) } else { ActionUse::NoAction };
        let nested = self.block_settings(inner, port, action_use);
        let mut rules = overrides(&nested.inheritable, &[&location.inheritable.value]);
        if nested.action.value != location.action.value {
            rules.extend(&nested.action);
        }
        rules.origin.set_block(inner.span());
        rules.origin.merge_explained(nested.action.origin);
        rules.origin.merge_explained(nested.inheritable.origin);
        rules
    }

    /// Translates `limit_except`. For a method that it does not list, its settings apply and all
    /// later steps are skipped.
    fn limit_except(
        &self,
        inner: &Scope<'_>,
        port: &Port<'_>,
        location: &BlockSettings,
    ) -> Located<Step> {
        let mut methods: Vec<_> =
            inner.block.args.iter().map(|method| method.to_ascii_uppercase()).collect();
        if methods.iter().any(|method| method == "GET") {
            methods.push("HEAD".to_owned());
        }
        let methods = methods.iter().map(|method| Template::literal(method)).collect();
        let mut origin = Origin::from(inner.span());
        let apply = origin.nest(KeyPath::of("apply"), self.nested_overrides(inner, port, location));
        let step = Step {
            unless: Some(Condition::Value(Builtin::RouteMethod.into(), Predicate::Equals(methods))),
            apply: Some(Box::new(apply)),
            then: AfterStep::Serve,
            ..Step::default()
        };
        Located { value: step, origin }
    }

    /// Translates `set`, `break`, `rewrite` or `return`. Returns `None` for any other directive.
    fn simple_step(
        &self,
        directive: &Directive,
        context: TemplateContext<'_>,
    ) -> Option<Located<Step>> {
        let step = match directive.name.as_str() {
            "set" => self.set_step(directive, context),
            "break" => Step { then: AfterStep::Serve, ..Step::default() },
            "rewrite" => self.rewrite_step(directive, context),
            "return" => self.return_step(directive, context)?,
            _ => return None,
        };
        Some(Located::at(directive.span, step))
    }

    /// Translates `rewrite regex replacement [flag]`.
    fn rewrite_step(&self, rewrite: &Directive, context: TemplateContext<'_>) -> Step {
        let regex = match rewrite.arg(0) {
            // This regex matches every path, so the step needs none.
            "^" => None,
            pcre => self.regex(rewrite, Subsystem::Http, Case::Sensitive, pcre),
        };
        // A final `?` drops the request's query string.
        let keeps_query = !rewrite.arg(1).ends_with('?');
        let replacement = rewrite.arg(1).strip_suffix('?').unwrap_or(rewrite.arg(1));
        let flag = rewrite.arg(2);
        if !["", "last", "break", "redirect", "permanent"].contains(&flag) {
            self.invalid_parameter(rewrite, flag);
        }

        if is_absolute_url(replacement) || flag == "redirect" || flag == "permanent" {
            let redirect = Redirect {
                to: self.template(rewrite, replacement, context),
                status: (flag == "permanent").then_some(Status(StatusCode::MOVED_PERMANENTLY)),
                keep_query: keeps_query,
            };
            return Step { regex, redirect: Some(Shorthand(redirect)), ..Step::default() };
        }
        let then = match flag {
            "last" => AfterStep::Route,
            "break" => AfterStep::Serve,
            _ => AfterStep::Next,
        };
        // nginx takes the new path as already decoded, but evenkeel decodes it.
        let (path, query) =
            replacement.split_at(replacement.find('?').unwrap_or(replacement.len()));
        let encoded = path.replace('%', "%25").replace('#', "%23") + query;
        Step {
            regex,
            rewrite: Some(self.template(rewrite, &encoded, context)),
            keep_query: if keeps_query { None } else { Some(false) },
            then,
            ..Step::default()
        }
    }

    /// Translates `return status [text]` or `return URL`.
    fn return_step(&self, directive: &Directive, context: TemplateContext<'_>) -> Option<Step> {
        let (code, text) = if directive.args.len() == 1 && is_absolute_url(directive.arg(0)) {
            (302, directive.arg(0))
        } else if let Some(status @ 200..1000) = parse_number(directive.arg(0)) {
            (status, directive.arg(1))
        } else {
            // The argument is not quoted, because it may be a body that lacks its status.
            self.error(
                directive,
                "has an invalid return code; give a status from 200 to 999, or a URL",
            );
            return None;
        };
        let status = self.status(directive.span, code);
        let template =
            if text.is_empty() { None } else { Some(self.template(directive, text, context)) };
        let respond = match (code, template) {
            (301..=303 | 307 | 308, Some(to)) => {
                let redirect = Redirect { to, status, keep_query: false };
                return Some(Step { redirect: Some(Shorthand(redirect)), ..Step::default() });
            }
            // For these statuses, nginx closes the connection without a response.
            (444 | 408 | 499, None) => Respond { closes: true, ..Respond::default() },
            (204 | 304 | 400.., None) => Respond { status, ..Respond::default() },
            (_, body) => Respond {
                status: if code == 200 { None } else { status },
                body,
                content_type: Some(BodyType::ByExtension),
                escape: text.contains('$').then_some(BodyEscape::None),
                ..Respond::default()
            },
        };
        Some(Step { respond: Some(Shorthand(respond)), ..Step::default() })
    }

    /// Translates the condition of an `if`. Returns `None` if it is invalid.
    fn if_condition(&self, block: &Directive, context: TemplateContext<'_>) -> Option<IfCondition> {
        let words =
            self.require(strip_parentheses(&block.args), block, "a condition in parentheses")?;
        let template = |text| self.template(block, text, context);
        let (operator, condition) = match words[..] {
            [variable] if variable.starts_with('$') => {
                ("", Condition::is_truthy(template(variable)))
            }
            [left, operator @ ("=" | "!="), right] => (
                operator,
                Condition::Value(template(left), Predicate::Equals(template(right).into())),
            ),
            [left, operator @ ("~" | "~*" | "!~" | "!~*"), pcre] => {
                let case =
                    if operator.ends_with('*') { Case::Insensitive } else { Case::Sensitive };
                let value = template(left);
                let regex = self.regex(block, Subsystem::Http, case, pcre)?;
                (operator, Condition::Value(value, Predicate::Matches(regex)))
            }
            [operator, path] if let Some(kind) = file_test_kind(operator) => {
                let path = self.path_template(block, path, context);
                (operator, Condition::Exists(self.parse_template(block.span, &path), kind))
            }
            _ => {
                self.error(block, "has an invalid condition; write a variable, a comparison, a regex match or a file test");
                return None;
            }
        };
        Some(if operator.starts_with('!') {
            IfCondition::Fails(condition)
        } else {
            IfCondition::Holds(condition)
        })
    }
}

/// Returns whether nginx takes `target` for a URL to redirect the client to.
fn is_absolute_url(target: &str) -> bool {
    ["http://", "https://", "$scheme"].iter().any(|start| target.starts_with(start))
}

/// Returns the words between the parentheses of a condition, or `None` if a parenthesis is missing.
fn strip_parentheses(args: &[String]) -> Option<Vec<&str>> {
    let mut words: Vec<_> = args.iter().map(String::as_str).collect();
    let first = words.first_mut()?;
    *first = first.strip_prefix('(')?;
    let last = words.last_mut()?;
    *last = last.strip_suffix(')')?;
    // A parenthesis that is a word of its own leaves an empty word, which must not pass for the
    // string `""`.
    if args.last()? == ")" {
        words.pop();
    }
    if args.first()? == "(" {
        words.remove(0);
    }
    Some(words)
}

/// Returns the kind of file that a test such as `-f` or `!-d` looks for.
fn file_test_kind(operator: &str) -> Option<FileKind> {
    match operator.trim_start_matches('!') {
        "-f" => Some(FileKind::File),
        "-d" => Some(FileKind::Directory),
        "-e" => Some(FileKind::Any),
        "-x" => Some(FileKind::Executable),
        _ => None,
    }
}
