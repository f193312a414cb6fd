//! Finds the commands of server-side includes in a page, such as `<!--# echo var="name" -->`.

/// What comes next in a page.
#[derive(Debug, PartialEq, Eq)]
pub enum Token<'a> {
    Text(&'a [u8]),
    Command(Command),
    /// A command that cannot be read.
    Invalid,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Command {
    pub name: String,
    /// The names and values of its parameters. A backslash before a quote has been removed.
    pub params: Vec<(String, Vec<u8>)>,
}

impl Command {
    pub fn param(&self, name: &str) -> Option<&[u8]> {
        self.params.iter().find(|(other, _)| other == name).map(|(_, value)| &value[..])
    }
}

/// Returns the token at the start of `input`, and its length. Returns `None` if that takes more
/// input, which is never more than [`MAX_COMMAND`] bytes.
pub fn next_token(input: &[u8]) -> Option<(Token<'_>, usize)> {
    let Some(rest) = input.strip_prefix(OPENING) else {
        let partial = || {
            let mut starts = input.len().saturating_sub(OPENING.len())..input.len();
            starts.find(|&start| OPENING.starts_with(&input[start..]))
        };
        let end = memchr::memmem::find(input, OPENING).or_else(partial).unwrap_or(input.len());
        return (end > 0).then(|| (Token::Text(&input[..end]), end));
    };
    let window = &rest[..rest.len().min(MAX_COMMAND)];
    let mut unread = window;
    let (token, length) = match command(&mut unread) {
        Ok(command) => (Token::Command(command), window.len() - unread.len()),
        Err(Stop::Incomplete) if window.len() < MAX_COMMAND => return None,
        Err(_) => match memchr::memmem::find(window, CLOSING) {
            Some(end) => (Token::Invalid, end + CLOSING.len()),
            None if window.len() < MAX_COMMAND => return None,
            None => (Token::Invalid, 0),
        },
    };
    Some((token, OPENING.len() + length))
}

enum Stop {
    Incomplete,
    Invalid,
}

/// Reads a command up to and including its `-->`.
fn command(input: &mut &[u8]) -> Result<Command, Stop> {
    let mut command = Command { name: word(input)?, params: Vec::new() };
    loop {
        *input = input.trim_ascii_start();
        if let Some(rest) = input.strip_prefix(CLOSING) {
            *input = rest;
            return Ok(command);
        }
        if CLOSING.starts_with(input) {
            return Err(Stop::Incomplete);
        }
        let name = word(input)?;
        if next_visible(input)? != b'=' || command.param(&name).is_some() {
            return Err(Stop::Invalid);
        }
        command.params.push((name, quoted(input)?));
    }
}

fn word(input: &mut &[u8]) -> Result<String, Stop> {
    let text = input.trim_ascii_start();
    let length =
        text.iter().position(|byte| !byte.is_ascii_alphabetic()).ok_or(Stop::Incomplete)?;
    let (word, rest) = text.split_at(length);
    *input = rest;
    if word.is_empty() { Err(Stop::Invalid) } else { Ok(String::from_utf8_lossy(word).into()) }
}

fn quoted(input: &mut &[u8]) -> Result<Vec<u8>, Stop> {
    let quote @ (b'"' | b'\'') = next_visible(input)? else { return Err(Stop::Invalid) };
    let mut value = Vec::new();
    loop {
        match next_byte(input)? {
            byte if byte == quote => return Ok(value),
            b'\\' => match next_byte(input)? {
                escaped if escaped == quote => value.push(escaped),
                escaped => value.extend([b'\\', escaped]),
            },
            byte => value.push(byte),
        }
    }
}

fn next_visible(input: &mut &[u8]) -> Result<u8, Stop> {
    *input = input.trim_ascii_start();
    next_byte(input)
}

fn next_byte(input: &mut &[u8]) -> Result<u8, Stop> {
    input.split_off_first().copied().ok_or(Stop::Incomplete)
}

const OPENING: &[u8] = b"<!--#";
const CLOSING: &[u8] = b"-->";

/// A longer command is invalid. nginx allows 256 bytes for each value.
pub const MAX_COMMAND: usize = 4 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_start_of_a_command_is_taken_for_text() {
        let page = br#"<!--# set var = 'a' value="-->\"\$" -->"#;
        for length in 0..page.len() {
            assert_eq!(next_token(&page[..length]), None, "{length}");
        }
        let params = vec![("var".into(), b"a".into()), ("value".into(), br#"-->"\$"#.into())];
        let command = Command { name: "set".into(), params };
        assert_eq!(next_token(page), Some((Token::Command(command), page.len())));
        assert_eq!(next_token(b"a<b<!-"), Some((Token::Text(b"a<b"), 3)));
    }

    #[test]
    fn a_malformed_or_endless_command_is_skipped() {
        assert_eq!(next_token(b"<!--# echo var=a -->b"), Some((Token::Invalid, 20)));
        let endless = [&b"<!--# echo var='"[..], &[b'a'; MAX_COMMAND]].concat();
        assert_eq!(next_token(&endless), Some((Token::Invalid, OPENING.len())));
    }
}
