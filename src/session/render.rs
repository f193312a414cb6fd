//! Evaluates templates. Data from a client is escaped for its destination, so it cannot change the
//! structure of a header, a URL or a log line.

use std::{borrow::Cow, rc::Rc};

use super::{Escape, EvaluationError, MarkedBytes, Session, marked_bytes::Mark};
use crate::config::{
    Builtin, FieldSource, Template, TemplatePart, UnreservedBuiltin, Variable, VariableName,
};

impl Session {
    /// Returns the unescaped value of `template`, marked with where each part came from.
    pub fn evaluate(&self, template: &Template) -> MarkedBytes {
        let mut value = MarkedBytes::default();
        for part in template.parts() {
            match part {
                TemplatePart::Literal(text) => value.bytes.extend_from_slice(text.as_bytes()),
                TemplatePart::Variable(variable) if value.bytes.len() > MAX_VALUE_LENGTH => {
                    self.fail_evaluation(|| EvaluationError::ValueTooLong {
                        variable: variable.clone(),
                        limit: MAX_VALUE_LENGTH,
                    });
                }
                TemplatePart::Variable(variable) => {
                    // A missing value counts as empty.
                    let _ = self.append_marked(variable, &mut value);
                }
            }
        }
        value
    }

    /// Like [`Self::evaluate`], without marks. A literal or `$method` is not copied.
    #[inline]
    pub fn text<'a>(&'a self, template: &'a Template) -> Cow<'a, [u8]> {
        match template.parts() {
            [TemplatePart::Literal(text)] => text.as_bytes().into(),
            [TemplatePart::Variable(Variable::Builtin(Builtin::Method))]
                if self.request.is_some() =>
            {
                self.request().method.as_str().as_bytes().into()
            }
            _ => self.evaluate(template).bytes.into(),
        }
    }

    /// Appends the value of `template`, with each variable escaped.
    pub fn render(&self, template: &Template, escape: Escape, into: &mut Vec<u8>) {
        render_with(template, escape, into, |variable, into| self.write_variable(variable, into));
    }

    /// Appends the value of `template` for use in a header. Control bytes are percent-encoded,
    /// unless they come from a header and so have been in one already.
    #[inline]
    pub fn render_header(&self, template: &Template, into: &mut Vec<u8>) {
        if let [TemplatePart::Literal(text)] = template.parts() {
            return into.extend_from_slice(text.as_bytes());
        }
        render_with(template, Escape::None, into, |variable, into| {
            let start = into.len();
            self.write_variable(variable, into)?;
            if !matches!(variable, Variable::Field(..)) && !is_always_printable(variable) {
                Escape::Header.apply_from(start, into);
            }
            Some(())
        });
    }

    /// Evaluates `template` as a URL or a path, and percent-encodes it.
    pub fn url(&self, template: &Template) -> Vec<u8> {
        self.as_url(self.evaluate(template))
    }

    /// Percent-encodes a value that is a URL or a path.
    pub fn as_url(&self, value: MarkedBytes) -> Vec<u8> {
        value.into_url(self.listener_context.query_values)
    }

    /// Evaluates `template` as a query string, and percent-encodes it. The result has no leading
    /// `?`.
    pub fn query(&self, template: &Template) -> Vec<u8> {
        let mut query = MarkedBytes::unmarked("?");
        query.append(&self.evaluate(template));
        query.into_url(self.listener_context.query_values).split_off(1)
    }

    /// Sets a user-defined variable for the rest of the session, and returns the stored value.
    pub fn set_variable(&self, name: &VariableName, value: MarkedBytes) -> Rc<MarkedBytes> {
        let value = Rc::new(value);
        let mut variables = self.variables.borrow_mut();
        variables.retain(|(other, _)| other != name);
        variables.push((name.clone(), value.clone()));
        value
    }

    /// Appends the unescaped value of `variable`. Returns `None`, and appends nothing, if it has no
    /// value.
    pub fn write_variable(&self, variable: &Variable, into: &mut Vec<u8>) -> Option<()> {
        match variable {
            Variable::Builtin(builtin) => self.write_builtin(*builtin, into)?,
            Variable::Field(source, name) => self.write_field(*source, name, into)?,
            Variable::Capture(number) => {
                into.extend_from_slice(&self.captures.borrow().get(number - 1)?.bytes);
            }
            Variable::Custom(name) => into.extend_from_slice(&self.custom_variable(name)?.bytes),
        }
        Some(())
    }

    /// Like [`Self::write_variable`], but also records where the bytes came from.
    fn append_marked(&self, variable: &Variable, into: &mut MarkedBytes) -> Option<()> {
        match variable {
            // These two have marks of their own.
            Variable::Capture(number) => into.append(self.captures.borrow().get(number - 1)?),
            Variable::Custom(name) => into.append(&*self.custom_variable(name)?),
            Variable::Builtin(_) | Variable::Field(..) => {
                let start = into.bytes.len();
                self.write_variable(variable, &mut into.bytes)?;
                if let Some(mark) = mark_of(variable) {
                    into.mark_from(start, mark);
                }
            }
        }
        Some(())
    }

    /// Returns the stored value of a user-defined variable, or else evaluates its map. If the
    /// config defines no such variable, it may be a built-in one.
    fn custom_variable(&self, name: &VariableName) -> Option<Rc<MarkedBytes>> {
        self.stored_variable(name).or_else(|| self.look_up(name)).or_else(|| {
            let mut value = Vec::new();
            self.write_unreserved(UnreservedBuiltin::named(name.as_str())?, &mut value)?;
            Some(Rc::new(MarkedBytes::unmarked(value)))
        })
    }

    /// Returns a value that `set`, a named group or an earlier map lookup has stored.
    pub fn stored_variable(&self, name: &VariableName) -> Option<Rc<MarkedBytes>> {
        let variables = self.variables.borrow();
        let (_, value) = variables.iter().find(|(other, _)| other == name)?;
        Some(value.clone())
    }
}

/// Appends the value of `template`. `write_variable` appends each variable, which is then escaped.
#[inline]
pub(super) fn render_with(
    template: &Template,
    escape: Escape,
    into: &mut Vec<u8>,
    write_variable: impl Fn(&Variable, &mut Vec<u8>) -> Option<()>,
) {
    for part in template.parts() {
        match part {
            TemplatePart::Literal(text) => into.extend_from_slice(text.as_bytes()),
            TemplatePart::Variable(variable) => {
                let start = into.len();
                match write_variable(variable, into) {
                    None if escape == Escape::Hex => into.push(b'-'),
                    _ if escape != Escape::Attribute && is_always_printable(variable) => {}
                    _ => escape.apply_from(start, into),
                }
            }
        }
    }
}

/// Returns whether `variable` is one of the common ones that we format ourselves, and that
/// therefore need no scan for bytes to escape.
fn is_always_printable(variable: &Variable) -> bool {
    use Builtin::{BytesSent, ClientIp, Scheme, Status, TimeClf};
    matches!(variable, Variable::Builtin(BytesSent | ClientIp | Scheme | Status | TimeClf))
}

/// Returns the mark that decides how a built-in variable or a field is encoded in a URL.
fn mark_of(variable: &Variable) -> Option<Mark> {
    match variable {
        Variable::Builtin(Builtin::Path) => Some(Mark::Decoded),
        Variable::Builtin(
            Builtin::Target
            | Builtin::Host
            | Builtin::RequestBody
            | Builtin::User
            | Builtin::RequestLine
            | Builtin::ForwardedFor,
        )
        | Variable::Field(FieldSource::Header | FieldSource::Cookie, _) => Some(Mark::FromClient),
        _ => None,
    }
}

/// The evaluation of a template fails once its value is longer than this. Without a limit, a rule
/// that sets a variable to two copies of itself could exhaust memory.
const MAX_VALUE_LENGTH: usize = 512 << 10;
