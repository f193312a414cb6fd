//! From text to words, by nginx's rules for quotes, escapes and comments.

use std::ops::Range;

pub enum Token {
    Word(String),
    Semicolon,
    Open,
    Close,
    End,
}

pub struct Lexer<'a> {
    text: &'a str,
    at: usize,
    /// The line that `counted` is on, from 1.
    line: usize,
    counted: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, line: 1, counted: 0 }
    }

    /// The next token with its bytes and its line; or what is wrong there.
    pub fn next(&mut self) -> (Result<Token, &'static str>, Range<usize>, usize) {
        loop {
            self.at = self.text.len() - self.rest().trim_start_matches(is_space).len();
            if !self.rest().starts_with('#') {
                break;
            }
            self.at += self.rest().find('\n').unwrap_or(self.rest().len());
        }
        let start = self.at;
        self.line += self.text[self.counted..start].matches('\n').count();
        self.counted = start;
        let token = match self.rest().as_bytes().first() {
            None => Ok(Token::End),
            Some(&quote @ (b'"' | b'\'')) => self.quoted(quote),
            Some(&byte @ (b';' | b'{' | b'}')) => {
                self.at += 1;
                Ok(match byte {
                    b';' => Token::Semicolon,
                    b'{' => Token::Open,
                    _ => Token::Close,
                })
            }
            Some(_) => self.bare(),
        };
        (token, start..self.at, self.line)
    }

    /// Passes over a block of Lua, whose braces may stand in its strings and comments. Says whether it ends.
    pub fn skip_script(&mut self) -> bool {
        let mut depth = 1;
        while let Some(first) = self.rest().chars().next().filter(|_| depth > 0) {
            let rest = self.rest();
            let until = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
            self.at += match first {
                '"' | '\'' => self
                    .end_of(|_, byte| char::from(byte) == first, 1)
                    .map_or(rest.len(), |end| end + 1),
                _ if rest.starts_with("[[") || rest.starts_with("--[[") => until("]]"),
                _ if rest.starts_with("--") => until("\n"),
                _ => first.len_utf8(),
            };
            depth += i32::from(first == '{') - i32::from(first == '}');
        }
        depth == 0
    }

    fn quoted(&mut self, quote: u8) -> Result<Token, &'static str> {
        let end = self.end_of(|_, byte| byte == quote, 1).ok_or("this quote is never closed")?;
        let word = unescape(&self.rest()[1..end]);
        self.at += end + 1;
        if self.rest().starts_with(|next| !is_space(next) && !";{)".contains(next)) {
            return Err("expected a space or `;` after the closing quote");
        }
        word
    }

    /// A `{` ends it, unless that begins the name of a variable.
    fn bare(&mut self) -> Result<Token, &'static str> {
        let ends = |before, byte| {
            is_space(char::from(byte)) || byte == b';' || (byte == b'{' && before != b'$')
        };
        let end = self.end_of(ends, 0).unwrap_or(self.rest().len());
        let word = unescape(&self.rest()[..end]);
        self.at += end;
        word
    }

    /// The first byte from `start` on that `ends` a word, given the one before it, and has no backslash.
    fn end_of(&self, ends: impl Fn(u8, u8) -> bool, start: usize) -> Option<usize> {
        let mut before = 0;
        let found = self.rest().bytes().enumerate().skip(start).find(|&(_, byte)| {
            let is_end = before != b'\\' && ends(before, byte);
            before = if before == b'\\' { 0 } else { byte };
            is_end
        });
        found.map(|(at, _)| at)
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }
}

/// Any other backslash stays, which is how regexes keep theirs.
fn unescape(text: &str) -> Result<Token, &'static str> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err("this is not UTF-8; save the file as UTF-8");
    }
    let (mut word, mut letters) = (String::new(), text.chars().peekable());
    while let Some(letter) = letters.next() {
        word.push(match letters.next_if(|next| letter == '\\' && "\"'\\trn".contains(*next)) {
            Some('t') => '\t',
            Some('r') => '\r',
            Some('n') => '\n',
            escaped => escaped.unwrap_or(letter),
        });
    }
    Ok(Token::Word(word))
}

fn is_space(letter: char) -> bool {
    matches!(letter, ' ' | '\t' | '\r' | '\n')
}
