//! Defines helper variables, for values that no single evenkeel variable holds.
//!
//! Each method returns the template that reads the new variable. Equal definitions get the same
//! name, and so are shared.

use crate::{
    config::{Map, OrderedMap, Pattern},
    nginx::{diagnostic::Span, translator::Translator},
};

impl Translator {
    /// Defines a variable whose value is the first capture of `regex` in the template `from`.
    pub fn capture_variable(
        &self,
        name_prefix: &str,
        span: Span,
        from: &str,
        regex: &str,
    ) -> String {
        let hash = crc32fast::hash(format!("{from}\n{regex}").as_bytes());
        let name = format!("{name_prefix}_{hash:08x}");
        self.define_variable(&name, span, || {
            let capture =
                self.parse(span, regex).map(|regex| (regex, self.parse_template(span, "$1")));
            Map {
                from: Some(self.parse_template(span, from)),
                patterns: OrderedMap(Vec::from_iter(capture)),
                cache: Some(false),
                ..Map::default()
            }
        });
        format!("${name}")
    }

    /// Defines a variable whose value is the template `value` if `regex` matches the template
    /// `from`, and else the template `default`.
    pub(super) fn regex_variable(
        &self,
        name_prefix: &str,
        span: Span,
        from: &str,
        regex: Pattern,
        value: &str,
        default: &str,
    ) -> String {
        let hash = crc32fast::hash([from, regex.as_str(), value].join("\n").as_bytes());
        let name = format!("{name_prefix}_{hash:08x}");
        self.define_variable(&name, span, || Map {
            from: Some(self.parse_template(span, from)),
            patterns: OrderedMap(vec![(regex, self.parse_template(span, value))]),
            default: self.parse_template(span, default),
            cache: Some(false),
            ..Map::default()
        });
        format!("${name}")
    }

    /// Defines a variable that has the value of the variable `translated_name`, or of the template
    /// `fallback` if that is empty.
    pub fn fallback_variable(&self, translated_name: &str, span: Span, fallback: &str) -> String {
        let name = format!("{translated_name}_{:08x}", crc32fast::hash(fallback.as_bytes()));
        self.define_variable(&name, span, || {
            let variable = self.parse_template(span, &format!("${translated_name}"));
            Map {
                from: Some(variable.clone()),
                values: OrderedMap(vec![(String::new(), self.parse_template(span, fallback))]),
                default: variable,
                cache: Some(false),
                ..Map::default()
            }
        });
        format!("${name}")
    }

    /// Defines nginx's built-in variable `nginx_name` as a map of the template `from`.
    pub(super) fn mapped_variable(
        &self,
        nginx_name: &str,
        span: Span,
        from: &str,
        values: &[(&str, &str)],
        default: &str,
    ) -> String {
        let name = format!("nginx_{nginx_name}");
        let template = |text| self.parse_template(span, text);
        self.define_variable(&name, span, || Map {
            from: Some(template(from)),
            values: OrderedMap(
                values.iter().map(|&(key, value)| (key.to_owned(), template(value))).collect(),
            ),
            default: template(default),
            ..Map::default()
        });
        format!("${name}")
    }
}
