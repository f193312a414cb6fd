//! Characters that look right and are not. Text from a web page, a chat or a word processor has them.

/// What to add to a message about `text`, if it has such a character. Else it is empty.
pub fn lookalike_hint(text: &str) -> &'static str {
    let hint = |character| match character {
        '\t' | '\n' | '\r' => None,
        '\u{a0}' | '\u{2000}'..='\u{200d}' | '\u{202f}' | '\u{3000}' | '\u{feff}' => {
            Some("; this line has a no-break or invisible space, so type it anew")
        }
        '\u{2018}'..='\u{201f}' => Some("; this line has curly quotes, so type straight ones"),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some("; this line has a dash, so type a plain `-`"),
        '\u{ff01}'..='\u{ff5e}' => Some("; this line has full-width characters, so type it anew"),
        '\u{300}'..='\u{36f}' => {
            Some("; an accent is a character of its own here, so copy the name to get it the same")
        }
        _ => {
            character.is_control().then_some("; this line has a control character, so remove that")
        }
    };
    text.chars().find_map(hint).unwrap_or_default()
}
