//! Defines `$fastcgi_script_name` and `$fastcgi_path_info`, from `fastcgi_split_path_info` and
//! `fastcgi_index`.

use crate::{
    config::Pattern,
    nginx::{
        diagnostic::Span,
        regex::Case,
        scope::{Scope, Subsystem},
        template::escape_dollars,
        translator::Translator,
    },
};

impl Translator {
    /// Returns the template for `$fastcgi_script_name`.
    pub(super) fn script_name(&self, scope: &Scope<'_>) -> String {
        let mut name = "$path".to_owned();
        if let Some((span, regex)) = self.path_info_regex(scope) {
            name = self.regex_variable("script", span, &name, regex, "$1", &name);
        }
        if let Some(index) = scope.get("fastcgi_index")
            && let Some(directory) = self.parse(index.span, r"(?s)^(.*/)\z")
        {
            let with_index = format!("$1{}", escape_dollars(index.arg(0)));
            name = self.regex_variable("script", index.span, &name, directory, &with_index, &name);
        }
        name
    }

    /// Returns the template for `$fastcgi_path_info`.
    pub(super) fn path_info(&self, scope: &Scope<'_>) -> String {
        let Some((span, regex)) = self.path_info_regex(scope) else { return String::new() };
        self.regex_variable("path_info", span, "$path", regex, "$2", "")
    }

    fn path_info_regex(&self, scope: &Scope<'_>) -> Option<(Span, Pattern)> {
        let split = scope.get("fastcgi_split_path_info")?;
        Some((split.span, self.regex(split, Subsystem::Http, Case::Sensitive, split.arg(0))?))
    }
}
