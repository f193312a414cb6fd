//! Translates the serving of static files: `root`, `alias`, `index`, `try_files`, `autoindex`,
//! `gzip_static` and `types`.

use std::sync::Arc;

use http::HeaderValue;

use crate::{
    config::{
        Coding, Files, InternalTarget, Listing, ListingFormat, MediaType, OneOrMany, OrFalse,
        OrderedMap, Rules, Shorthand, Symlinks, Template, Templates,
    },
    nginx::{
        location_match::{LocationMatch, encode_path},
        origin::{Located, set},
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::parse_number,
        variables::DocumentRoot,
    },
};

impl Translator {
    /// Returns the `files` action of a block, or `None` if its `root` or `alias` is invalid.
    pub(super) fn files(&self, context: TemplateContext<'_>) -> Option<Files> {
        let scope = context.scope;
        let mut files = self.try_files(context)?;
        let mut index = Vec::new();
        for directive in scope.all("index") {
            index.extend(directive.args.iter().map(|name| self.template(directive, name, context)));
        }
        if !index.is_empty() && index != [Template::literal("index.html")] {
            files.index = Some(Templates(OneOrMany(index)));
        }
        files.etag = scope.is_off("etag").then_some(false);
        files.listing = listing(scope).map(|listing| OrFalse(Some(Shorthand(listing))));
        for coding in [Coding::Brotli, Coding::Zstd, Coding::Gzip] {
            let Some(directive) = scope.get_unless_off(&format!("{}_static", coding.key())) else {
                continue;
            };
            files.precompressed.0.push(coding);
            if directive.arg(0) == "always" {
                files.precompressed_always.0.push(coding);
            } else if coding == Coding::Gzip {
                files.precompressed_if = self.gzip_condition(scope);
            }
        }
        Some(files)
    }

    /// Returns the keys of `files` that say where a block's files are, and which of them are tried.
    pub(super) fn try_files(&self, context: TemplateContext<'_>) -> Option<Files> {
        let scope = context.scope;
        let DocumentRoot { template, alias_for } = self.document_root(context)?;
        // An inherited `alias` replaces the path of the location that sets it, and not that of this
        // location.
        let location = scope.ancestors().find(|scope| LocationMatch::of(scope.block).is_some());
        let is_inherited = location.is_some_and(|location| !location.has_own("alias"));
        let replaced_prefix =
            if is_inherited { alias_for.and_then(LocationMatch::path) } else { None };

        let span = scope.span_of(if alias_for.is_some() { "alias" } else { "root" });
        let mut files = Files {
            prefix: replaced_prefix.and_then(|prefix| self.parse(span, &encode_path(prefix))),
            symlinks: Symlinks::Follow,
            ..Files::default()
        };
        let directory = Some(self.parse_template(span, &template));
        if alias_for.is_some() {
            files.alias = directory;
        } else {
            files.root = directory;
        }
        // Unlike the other directives here, `try_files` is not inherited.
        if let Some(try_files) = scope.own("try_files").last()
            && let Some((fallback, paths)) = try_files.args.split_last()
        {
            files.r#try =
                Some(paths.iter().map(|path| self.template(try_files, path, context)).collect());
            files.fallback = self.try_files_fallback(try_files, fallback, context);
        }
        Some(files)
    }

    /// Translates the last argument of `try_files`, which is `=status` or the target of an internal
    /// redirect.
    fn try_files_fallback(
        &self,
        try_files: &Directive,
        fallback: &str,
        context: TemplateContext<'_>,
    ) -> Option<InternalTarget> {
        let status = |code| self.status(try_files.span, code).map(InternalTarget::Status);
        match fallback.strip_prefix('=') {
            Some(code) => {
                status(self.parse_arg(try_files, code, parse_number, "a status after \"=\"")?)
            }
            None => self.redirect_target(try_files, fallback, context).or_else(|| status(500)),
        }
    }

    /// Adds the settings for `types` and `default_type`.
    pub(super) fn mime_types(&self, scope: &Scope<'_>, settings: &mut Located<Rules>) {
        let blocks = scope.all("types");
        let mut types = Vec::new();
        if blocks.is_empty() {
            for (extension, mime_type) in DEFAULT_TYPES {
                types.push((extension.to_owned(), MediaType(HeaderValue::from_static(mime_type))));
            }
        }
        let mut uses_builtin_types = false;
        for entry in blocks.iter().flat_map(|block| block.children()) {
            if entry.block.is_some() {
                self.error_at(
                    entry.span,
                    "unexpected \"{\" in `types`, an entry is a MIME type and its extensions",
                );
            }
            // `Directive::builtin_mime_types` marks its block by an entry without a name.
            uses_builtin_types |= entry.name.is_empty();
            let Some(mime_type) = self.parse::<MediaType>(entry.span, &entry.name) else {
                continue;
            };
            for extension in &entry.args {
                types.push((extension.trim().to_ascii_lowercase(), mime_type.clone()));
            }
        }
        let span = scope.span_of("default_type");
        set!(
            settings.default_type =
                self.parse(span, scope.value("default_type").unwrap_or("text/plain")),
            span
        );
        set!(settings.builtin_mime_types = Some(uses_builtin_types), scope.span_of("types"));
        set!(
            settings.mime_types = Some(Arc::new(OrderedMap::keeping_last(types))),
            scope.span_of("types")
        );
    }
}

/// Translates `autoindex` and the directives that go with it.
fn listing(scope: &Scope<'_>) -> Option<Listing> {
    let format = match scope.value("autoindex_format") {
        Some("json") => ListingFormat::Json,
        Some("jsonp") => ListingFormat::Jsonp,
        Some("xml") => ListingFormat::Xml,
        _ => ListingFormat::Html,
    };
    scope.is_on("autoindex").then(|| Listing {
        format,
        round_sizes: scope.is_off("autoindex_exact_size"),
        local_time: scope.is_on("autoindex_localtime"),
    })
}

/// The types that nginx knows if a config has no `types` block.
const DEFAULT_TYPES: [(&str, &str); 3] =
    [("html", "text/html"), ("gif", "image/gif"), ("jpg", "image/jpeg")];
