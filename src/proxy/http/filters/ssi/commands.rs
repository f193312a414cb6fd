//! Runs the commands of one page, as nginx does.

use std::{collections::HashMap, rc::Rc};

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::values::{MAX_VALUE, Values};
use crate::{
    config::Ssi,
    proxy::http::{
        context::RequestContext,
        subrequest::{Detached, Inclusion, SubrequestFuture},
    },
    runtime::Timer,
    session::{Escape, Session, encode_path},
    wire::ssi::{Command, Token},
};

pub struct Interpreter {
    /// A copy of the page's request, for its variables and its subrequests.
    request: Detached,
    inclusion: Inclusion,
    /// The `if` commands that are open, the innermost last.
    branches: Vec<Branch>,
    /// The number of open `if` commands beyond [`MAX_NESTED_IFS`].
    excess_ifs: usize,
    blocks: HashMap<Vec<u8>, Rc<[u8]>>,
    /// The `block` that is being read: its name, and its text so far.
    open_block: Option<(Vec<u8>, Vec<u8>)>,
    /// `None` if errors are silent.
    error_text: Option<Bytes>,
    time_format: Vec<u8>,
}

/// What becomes of a token.
pub enum Action {
    Keep,
    Drop,
    Write(Vec<u8>),
    Include(Include),
}

pub struct Include {
    target: Vec<u8>,
    /// The text to use if the response is empty or an error.
    pub stub: Option<Rc<[u8]>>,
    /// The variable that gets the response, which is then not shown.
    pub set: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Branch {
    Taken,
    /// No branch of this `if` has been taken yet.
    Waiting,
    Skipped,
}

/// Why a command has failed.
pub type CommandError = &'static str;

impl Interpreter {
    pub fn new(settings: &Ssi, context: &RequestContext<'_>) -> Self {
        Self {
            request: context.detach(),
            inclusion: context.inclusion.clone().unwrap_or_default(),
            branches: Vec::new(),
            excess_ifs: 0,
            blocks: HashMap::new(),
            open_block: None,
            error_text: (!settings.silent_errors).then_some(Bytes::from_static(DEFAULT_ERROR_TEXT)),
            time_format: DEFAULT_TIME_FORMAT.into(),
        }
    }

    /// Runs a token, whose text in the page is `source`.
    pub fn run(&mut self, token: &Token<'_>, source: &[u8]) -> Result<Action, CommandError> {
        let command = if let Token::Command(command) = token { Some(command) } else { None };
        if self.open_block.is_some() {
            return self.read_block(command, source).map(|()| Action::Drop);
        }
        if let Some(command) = command
            && ["if", "elif", "else", "endif"].contains(&command.name.as_str())
        {
            return self.branch(command).map(|()| Action::Drop);
        }
        match token {
            _ if !self.is_shown() => Ok(Action::Drop),
            Token::Text(_) => Ok(Action::Keep),
            Token::Command(command) => self.run_command(command),
            Token::Invalid => Err("the command is malformed"),
        }
    }

    fn run_command(&mut self, command: &Command) -> Result<Action, CommandError> {
        let known: &[_] = match command.name.as_str() {
            "echo" => &["var", "default", "encoding"],
            "include" => &["virtual", "file", "wait", "stub", "set"],
            "set" => &["var", "value"],
            "config" => &["errmsg", "timefmt"],
            "block" => &["name"],
            _ => return Err("the command is unknown"),
        };
        if command.params.iter().any(|(name, _)| !known.contains(&name.as_str())) {
            return Err("the command has an unknown parameter");
        }
        match command.name.as_str() {
            "echo" => return self.echo(command).map(Action::Write),
            "include" => return self.include(command).map(Action::Include),
            "set" => {
                let value = self.values().expand(required(command, "value")?)?;
                self.set_variable(required(command, "var")?, value.bytes)?;
            }
            "block" => self.open_block = Some((required(command, "name")?.to_vec(), Vec::new())),
            _ => self.configure(command),
        }
        Ok(Action::Drop)
    }

    fn configure(&mut self, command: &Command) {
        if let Some(text) = command.param("errmsg").filter(|_| self.error_text.is_some()) {
            self.error_text = Some(text.to_vec().into());
        }
        if let Some(format) = command.param("timefmt") {
            self.time_format = format.to_vec();
        }
    }

    fn echo(&self, command: &Command) -> Result<Vec<u8>, CommandError> {
        const IN_URL: &AsciiSet =
            &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>').add(b'?');
        let value = self.values().get(required(command, "var")?).map(|value| value.bytes);
        let value = value.unwrap_or_else(|| command.param("default").unwrap_or(b"(none)").to_vec());
        let mut output = Vec::new();
        match command.param("encoding").unwrap_or(b"entity") {
            b"entity" => Escape::NamedHtml.write(&value, &mut output),
            b"url" => output.extend(percent_encode(&value, IN_URL).flat_map(str::bytes)),
            b"none" => output = value,
            _ => return Err("`encoding` is not `entity`, `url` or `none`"),
        }
        Ok(output)
    }

    fn include(&self, command: &Command) -> Result<Include, CommandError> {
        let target = command.param("virtual").xor(command.param("file"));
        let target = target.ok_or("`include` needs either `virtual` or `file`")?;
        let mut target = self.request.transaction.session.as_url(self.values().expand(target)?);
        if !target.starts_with(b"/") {
            let path = self.request.transaction.session.request().path();
            let directory =
                path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
            target.splice(..0, encode_path(&path[..directory]));
        }
        let stub = command.param("stub").map(|name| self.blocks.get(name).cloned());
        let stub = stub.map(|block| block.ok_or("`stub` names no earlier `block`")).transpose()?;
        self.inclusion.count()?;
        Ok(Include { target, stub, set: command.param("set").map(Vec::from) })
    }

    pub fn fetch(&mut self, include: &Include, timer: &Timer) -> SubrequestFuture {
        self.request.context(timer).include(&include.target, self.inclusion.nested())
    }

    fn branch(&mut self, command: &Command) -> Result<(), CommandError> {
        // An `if` that is too deep shows neither of its branches. It still has its own `endif`,
        // which must not end an outer branch.
        if command.name == "if" && self.branches.len() == MAX_NESTED_IFS {
            let is_shown = self.is_shown();
            self.excess_ifs += 1;
            return if is_shown { Err("`if` is nested too deeply") } else { Ok(()) };
        }
        if self.excess_ifs > 0 {
            if command.name == "endif" {
                self.excess_ifs -= 1;
            }
            return Ok(());
        }
        if command.name == "if" {
            self.branches.push(if self.is_shown() { Branch::Waiting } else { Branch::Skipped });
        }
        let branch = self.branches.pop().ok_or("the command has no `if` before it")?;
        let holds = match command.name.as_str() {
            "endif" => return Ok(()),
            _ if branch != Branch::Waiting => Ok(None),
            "else" => Ok(Some(true)),
            _ => required(command, "expr").and_then(|expr| self.values().holds(expr)).map(Some),
        };
        // A condition that cannot be tested shows neither of its branches.
        self.branches.push(match holds {
            Ok(Some(true)) => Branch::Taken,
            Ok(Some(false)) => Branch::Waiting,
            Ok(None) | Err(_) => Branch::Skipped,
        });
        holds.map(drop)
    }

    fn read_block(&mut self, command: Option<&Command>, source: &[u8]) -> Result<(), CommandError> {
        let Some((name, mut text)) = self.open_block.take() else { return Ok(()) };
        let is_too_large = text.len() > MAX_VALUE || self.blocks.len() >= MAX_BLOCKS;
        if command.is_some_and(|command| command.name == "endblock") {
            if is_too_large {
                return Err("the page has too many blocks, or one that is too large");
            }
            self.blocks.insert(name, text.into());
            return Ok(());
        }
        if !is_too_large {
            text.extend_from_slice(source);
        }
        self.open_block = Some((name, text));
        Ok(())
    }

    pub fn set_variable(&self, name: &[u8], value: Vec<u8>) -> Result<(), CommandError> {
        self.values().set(name, value)
    }

    pub fn error_text(&self) -> Bytes {
        self.error_text.clone().unwrap_or_default()
    }

    pub fn session(&self) -> &Session {
        &self.request.transaction.session
    }

    fn is_shown(&self) -> bool {
        self.excess_ifs == 0 && self.branches.last().is_none_or(|&branch| branch == Branch::Taken)
    }

    fn values(&self) -> Values<'_> {
        Values {
            session: &self.request.transaction.session,
            page_variables: &self.inclusion.page.variables,
            time_format: &self.time_format,
        }
    }
}

fn required<'a>(command: &'a Command, name: &str) -> Result<&'a [u8], CommandError> {
    command.param(name).ok_or("the command lacks a parameter that it needs")
}

// These two are the same as in nginx, so that a page looks the same.
const DEFAULT_ERROR_TEXT: &[u8] = b"[an error occurred while processing the directive]";
const DEFAULT_TIME_FORMAT: &str = "%A, %d-%b-%Y %H:%M:%S %Z";

/// nginx allows no nesting at all.
const MAX_NESTED_IFS: usize = 16;

const MAX_BLOCKS: usize = 32;
