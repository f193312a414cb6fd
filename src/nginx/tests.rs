use std::path::{Path, PathBuf};

use super::{FileSystem, Options, translate};
use crate::config::{self, UsedBy};

#[test]
fn keywords_mean_the_same_in_any_case() {
    let tls = "listen 1 ssl; ssl_certificate a; ssl_certificate_key a; ssl_client_certificate a;";
    for config in [
        "stream { server { listen 1; proxy_pass a:1; proxy_protocol OFF; } }",
        "stream { server { listen 1; proxy_pass a:1; proxy_protocol V2; proxy_half_close ON; } }",
        "server { satisfy ANY; allow ::1; deny all; auth_request /a; autoindex OFF; }",
        "server { add_header a b; location / { add_header_inherit MERGE; add_header c d; } }",
        "server { gzip ON; gzip_proxied ANY; location / { proxy_pass http://a; proxy_next_upstream OFF; } }",
        &format!("server {{ {tls} ssl_verify_client OFF; ssl_protocols TLSv1.2 tlsv1.3; }}"),
        &format!("server {{ {tls} ssl_verify_client OPTIONAL; }}"),
    ] {
        let output = output_of(config);
        assert!(output.contains("[[listener]]"), "{output}");
        assert_eq!(output, output_of(&config.to_lowercase()));
    }
}

#[test]
fn a_lookalike_character_is_reported_whether_or_not_the_config_loads() {
    for (directive, hint) in [
        ("listen\u{a0}80;", "no-break"),
        ("server_name a\u{a0}b;", "no-break"),
        ("\u{feff}listen 80;", "invisible"),
        ("add_header a \u{201c}b c\u{201d};", "curly quotes"),
        ("add_header a \u{201c}b\u{201d};", "curly quotes"),
        ("\x1a", "control character"),
        ("server_name a.test, b.test;", "no host can have"),
        ("server_name café.test;", "`xn--`"),
    ] {
        let output = output_of(&format!("server {{\n{directive} }}"));
        assert!(output.contains("a.conf:2: ") && output.contains(hint), "{output}");
    }
    let output = output_of("server { server_name --; return 200 '\u{201c}a\u{a0}b'; }");
    assert!(!output.contains("a.conf"), "{output}");
}

#[test]
fn a_message_names_the_value_and_the_other_line_involved() {
    for (config, message) in [
        (
            "server { server_name a.example; }\nserver { server_name a.example b.example; }",
            r#"a.conf:2: duplicate server name "a.example" on 0.0.0.0:80; the server at line 1 is used"#,
        ),
        (
            "server { satisfy any;\nsatisfy all; }",
            r#"a.conf:2: "satisfy" directive is duplicate; remove it, or the one at line 1"#,
        ),
        (
            "server { gzip yes; }",
            r#"invalid value "yes" in "gzip" directive, it must be "on" or "off""#,
        ),
        (
            "server { alias /a; }",
            r#""alias" directive is not allowed here, in an http `server`; move it to `location`"#,
        ),
    ] {
        let output = output_of(config);
        assert!(output.contains(message), "{output}");
    }
}

#[test]
fn a_cache_path_without_a_valid_keys_zone_is_an_error_even_if_nothing_uses_it() {
    for path in ["proxy_cache_path /a levels=1;", "fastcgi_cache_path /a keys_zone=a;"] {
        let output = output_of(&format!("{path} server {{ }}"));
        assert_eq!(output.matches("needs `keys_zone=NAME:SIZE`").count(), 1, "{output}");
    }
}

#[test]
fn an_error_never_quotes_an_argument_that_can_hold_a_secret() {
    for config in [
        "server { return hunter2; }",
        "server { return 200 hunter2 hunter2; }",
        "server { set hunter2 hunter2; }",
        "server { set $a hunter2$nope; }",
        "server { add_header Authorization Bearer hunter2; }",
        "server { add_header Authorization:hunter2 a; }",
        "server { location / { proxy_pass http://user:hunter2@a; } }",
        "server { listen 1 ssl; ssl_certificate a; ssl_certificate_key data:hunter2; }",
        "map $host $a { hunter2 hunter2$nope; hunter2 hunter2 hunter2; } server { }",
        "map $host $a { hunter2 hunter2 } server { }",
    ] {
        let output = output_of(config);
        assert!(output.starts_with("a.conf:1: ") && !output.contains("hunter2"), "{output}");
    }
}

#[test]
fn responses_are_buffered_as_the_proxy_directives_say() {
    let ignore = "proxy_ignore_headers x-accel-buffering;";
    for (directives, expected) in [
        ("", r#"{ memory = "32KiB", directory = "/var/cache/nginx/proxy_temp" }"#),
        (
            "proxy_buffers 16 8k; proxy_temp_path t 1 2;",
            r#"{ memory = "128KiB", directory = "/t" }"#,
        ),
        ("proxy_max_temp_file_size 0;", r#"max_file_size = "0B""#),
        ("proxy_buffering off;", "by_default = false"),
        (ignore, "x_accel_buffering = false"),
        ("proxy_buffer_size 128k;", r#"max_response_header_size = "128KiB""#),
    ] {
        let output =
            output_of(&format!("server {{ {directives} location / {{ proxy_pass http://a; }} }}"));
        assert!(output.contains(expected) && !output.contains("a.conf"), "{output}");
    }
    for location in [
        "grpc_pass a:1; grpc_buffer_size 8k;",
        &format!("proxy_pass http://a; proxy_buffering off; {ignore}"),
    ] {
        let output = output_of(&format!("server {{ location / {{ {location} }} }}"));
        assert!(output.contains("pool = "), "{output}");
        assert!(output.contains("buffer_response = false"), "{output}");
        assert!(!output.contains("max_response"), "{output}");
    }
}

#[test]
fn a_port_admits_the_largest_header_that_any_of_its_servers_does() {
    for (servers, total, line) in [
        ("server { }", "33KiB", "8KiB"),
        (
            "server { client_header_buffer_size 1m; large_client_header_buffers 2 1m; }",
            "3MiB",
            "1MiB",
        ),
        (
            "server { large_client_header_buffers 4 1k; }
             server { server_name a; large_client_header_buffers 2 64k; }",
            "257KiB",
            "64KiB",
        ),
    ] {
        let output = output_of(servers);
        let limits = format!("max_header_size = \"{total}\"\nmax_header_line_size = \"{line}\"");
        assert!(output.contains(&limits), "{output}");
    }
}

#[test]
fn a_problem_with_the_config_is_reported_at_the_directive_that_caused_it() {
    for (config, message) in [
        ("server { location / { location /a {\nlimit_req zone=a; } } }", "no limit is named `a`"),
        ("server { location /a { } location /b { }\nlimit_conn a 1; }", "no limit is named `a`"),
        ("server { location /a { }\nlocation /a { } }", "the same"),
        (
            "upstream a {\nserver a:1 weight=0; } server { location / { proxy_pass http://a; } }",
            "from 1 to 65535",
        ),
        ("server { gzip on;\ngzip_comp_level 10; }", "from 1 to 9"),
        (
            "stream { server { listen 1; return a; } server { listen 1; server_name b; return b;\nlimit_conn a 1; } }",
            "no limit is named `a`",
        ),
    ] {
        let translated =
            translate("a.conf", Path::new("/a.conf"), config, &Options::default(), &mut NoFiles);
        let report = translated.map_or_else(
            |report| report,
            |translation| translation.report(translation.config.problems(UsedBy::Binary)),
        );
        let report = report.to_string();
        assert!(report.starts_with("a.conf:2: ") && report.contains(message), "{config}: {report}");
    }
}

/// Translates `config`, and returns the TOML followed by the notices, or else the errors.
fn output_of(config: &str) -> String {
    match translate("a.conf", Path::new("/a.conf"), config, &Options::default(), &mut NoFiles) {
        Ok(translation) => {
            let notices: Vec<_> = translation.notices().map(|notice| notice.to_string()).collect();
            config::toml::print(&translation.config).unwrap() + &notices.join("\n")
        }
        Err(report) => report.to_string(),
    }
}

struct NoFiles;

impl FileSystem for NoFiles {
    fn read(&mut self, _: &Path) -> Result<Vec<u8>, String> {
        Err("there is no such file".to_owned())
    }

    fn exists(&mut self, _: &Path) -> bool {
        false
    }

    fn glob(&mut self, _: &Path) -> Vec<PathBuf> {
        Vec::new()
    }
}
