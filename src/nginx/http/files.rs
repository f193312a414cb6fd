//! `root`, `alias`, `index`, `try_files` and `types`.

use super::location::{Match, encoded};
use crate::nginx::{
    lowering::Lowering,
    output::{Keys, Value, is, one_or_many, table},
    regex,
    scope::Scope,
    variables::{Setting, append, plain},
};

/// The directory that is in force.
struct Directory<'a> {
    template: String,
    /// For an `alias`, what its location matches.
    stands_for: Option<Match<'a>>,
}

impl Lowering {
    pub(super) fn files(&self, setting: Setting<'_>) -> Value {
        let (scope, Some(Directory { template, stands_for })) =
            (setting.scope, self.directory(setting))
        else {
            return false.into();
        };
        let is_inherited = scope
            .outwards()
            .find(|scope| Match::of(scope.block).is_some())
            .is_some_and(|location| location.own("alias").is_empty());
        let prefix = stands_for.and_then(Match::text).filter(|_| is_inherited);
        let index = scope.all("index").iter().flat_map(|index| {
            index.args.iter().map(|name| self.template(index, name, setting).into())
        });
        let index = Some(index.collect::<Vec<Value>>())
            .filter(|names| !names.is_empty() && *names != ["index.html".into()]);

        // Unlike all else, it is not inherited.
        let tries =
            scope.own("try_files").last().and_then(|tries| Some((tries, tries.args.split_last()?)));
        let candidates = tries.map(|(tries, (_, candidates))| {
            candidates.iter().map(|path| self.template(tries, path, setting)).collect::<Vec<_>>()
        });
        let fallback = tries.and_then(|(tries, (last, _))| match last.strip_prefix('=') {
            Some(status) => self
                .require(status.parse::<u32>().ok(), tries, "a status after `=`")
                .map(Value::from),
            None => self.goto(tries, last, setting).or(is(500)),
        });
        table([
            (if stands_for.is_some() { "alias" } else { "root" }, is(template)),
            ("prefix", prefix.map(|prefix| encoded(prefix).into())),
            ("index", index.map(one_or_many)),
            ("try", candidates.map(Value::from)),
            ("fallback", fallback),
            ("etag", scope.is_off("etag").then_some(false.into())),
            ("symlinks", is("follow")),
        ])
    }

    fn directory<'a>(&self, setting: Setting<'a>) -> Option<Directory<'a>> {
        let Some(holder) = setting.scope.nearest(&["root", "alias"]) else {
            return Some(Directory {
                template: plain(&self.under_prefix("html")),
                stands_for: None,
            });
        };
        let directive = holder.own("alias").last().or(holder.own("root").last())?;
        let text = directive.arg(0);
        let is_circular = ["document_root", "realpath_root", "request_filename"]
            .iter()
            .any(|name| text.to_ascii_lowercase().contains(name) && text.contains('$'));
        self.require(
            (!is_circular).then_some(()),
            directive,
            "a path that does not depend on itself",
        )?;
        let stands_for = Match::of(holder.block).filter(|_| directive.name == "alias");
        let text =
            if stands_for.is_some() || text == "/" { text } else { text.trim_end_matches('/') };
        Some(Directory { template: self.path_template(directive, text, setting), stands_for })
    }

    pub(in crate::nginx) fn document_root(&self, setting: Setting<'_>) -> Option<String> {
        self.directory(setting).map(|directory| directory.template)
    }

    pub(in crate::nginx) fn request_filename(&self, setting: Setting<'_>) -> Option<String> {
        let Directory { mut template, stands_for } = self.directory(setting)?;
        let rest = match stands_for.map(Match::text) {
            None => "$path".to_owned(),
            Some(Some(prefix)) => self.extract(
                "rest",
                setting.scope.origin(),
                "$path",
                &format!("^{}(.*)", regex::literal(prefix)),
            ),
            Some(None) => String::new(),
        };
        append(&mut template, &rest);
        Some(template)
    }

    pub(super) fn media_types(&self, scope: &Scope<'_>, wants: &mut Keys) {
        let (blocks, origin) = (scope.all("types"), scope.origin_of("types"));
        let mut types = toml::Table::new();
        if blocks.is_empty() {
            types.extend(
                [("html", "text/html"), ("gif", "image/gif"), ("jpg", "image/jpeg")]
                    .map(|(extension, kind)| (extension.to_owned(), kind.into())),
            );
        }
        let entries = || blocks.iter().flat_map(|block| block.inside());
        for entry in entries() {
            if entry.block.is_some() {
                self.refuse_at(entry.origin, "an entry of `types` is a type and its extensions");
            }
            types.extend(entry.args.iter().map(|extension| {
                (extension.trim().to_ascii_lowercase(), entry.name.as_str().into())
            }));
        }
        wants.set(
            "default_type",
            scope.word("default_type").unwrap_or("text/plain"),
            scope.origin_of("default_type"),
        );
        wants.set("builtin_mime_types", entries().any(|entry| entry.name.is_empty()), origin);
        wants.set("mime_types", types, origin);
    }
}
