//! Bounds how deeply a TOML text nests, before it is parsed.
//!
//! The parser limits the parts of a key and the depth of brackets, but each by itself. Together
//! they can make a tree so deep that decoding it, or just dropping it, overflows the stack.

use std::ops::Range;

use toml_parser::{Source, lexer::TokenKind};

/// Returns the span of the first token at which the open brackets and the dots of their keys add up
/// to more than `max_depth`.
pub fn find_too_deep(text: &str, max_depth: usize) -> Option<Range<usize>> {
    // The depth just inside each bracket that is open.
    let mut brackets = Vec::new();
    let mut depth = 0;
    for token in Source::new(text).lex() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                depth += 1;
                brackets.push(depth);
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => {
                depth = brackets.pop().map_or(0, |inside| inside - 1);
            }
            TokenKind::Comma => depth = brackets.last().copied().unwrap_or(0),
            // Inside brackets, a value may be on another line than its key.
            TokenKind::Newline if brackets.is_empty() => depth = 0,
            _ => {}
        }
        if depth > max_depth {
            return Some(token.span().start()..token.span().end());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dots_and_brackets_add_up_and_siblings_and_strings_do_not() {
        let is_too_deep = |text: &str| find_too_deep(text, 4).is_some();
        assert!(!is_too_deep(
            "[[a.b.c]]\na.b = { c.d = 1, e.f = [1, 2], g = '.[{.[{' } # ....\na.b.c.d.e = 1"
        ));
        assert!(is_too_deep("a.b = { c.d = { e.f = 1 } }"));
        assert!(is_too_deep("a.b = { c.d =\n { e.f = 1 } }"));
    }
}
