//! Holds the manual against the binary.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::kit::*;

fn files_in(directory: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn page(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap()
}

/// Examples name addresses that are not ours, so they are only ever checked, never run.
fn check(config: &str) -> Finished {
    let authority = tls::Authority::new();
    let (launch, shop) = (authority.launch(), authority.issue("shop.test"));
    fs::write(launch.directory.path().join("shop.pem"), shop.cert + &shop.key).unwrap();
    fs::write(launch.directory.path().join("admin.token"), "0123456789abcdef").unwrap();
    fs::write(launch.directory.path().join("users.htpasswd"), "a:{PLAIN}b").unwrap();
    fs::write(launch.directory.path().join("blocked.txt"), "ads.example").unwrap();
    fs::write(launch.directory.path().join("app.upstreams"), "192.0.2.7:8080").unwrap();
    fs::write(launch.path(), config).unwrap();
    Process::run(
        evenkeel()
            .env_clear()
            .env("SSL_CERT_FILE", launch.directory.path().join("ca.crt"))
            .args(["check", "-c"])
            .arg(launch.path()),
    )
}

#[test]
fn every_example_is_a_valid_config() {
    let read = |path| fs::read_to_string(path).unwrap();
    let pages: Vec<_> = files_in("docs")
        .into_iter()
        .filter(|path| path.extension().unwrap() == "md")
        .map(read)
        .chain([page("README.md")])
        .collect();
    let blocks = pages.iter().flat_map(|page| {
        page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned())
    });
    let examples: Vec<_> =
        blocks.chain(files_in("config/examples").into_iter().map(read)).collect();
    assert!(examples.len() > 5);
    for example in examples {
        check(&example).output();
    }
}

#[test]
fn every_key_is_in_the_reference() {
    let reference = page("docs/configuration.md");
    let printed = Process::run(evenkeel().arg("schema")).output();
    let schema: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let definitions = schema["definitions"].as_object().unwrap().iter();
    // The reference explains `{ hex = "…" }` as a form of value, and gives it no row of its own.
    let nested = definitions.filter(|(name, _)| *name != "PayloadTable");
    let tables = nested.map(|(name, definition)| (name.as_str(), definition));
    for (table, definition) in tables.chain([("the top level", &schema)]) {
        let Some(properties) = definition["properties"].as_object() else { continue };
        for key in properties.keys() {
            let spellings = [
                format!("| `{key}` |"),
                format!(".{key}` |"),
                format!("| `{key}."),
                format!("{key}]"),
                format!("[{key}."),
            ];
            assert!(spellings.iter().any(|spelling| reference.contains(spelling)), "{table} {key}");
        }
    }
}

#[test]
fn the_documented_metrics_are_the_real_ones() {
    let clock = ntp::NtpUpstream::new(ntp::Clock::good("a"));
    let config = ["tcp", "udp", "http", "dns", "ntp"].map(|protocol| {
        listener(
            protocol,
            free_address(),
            &[if protocol == "ntp" { clock.address } else { free_address() }],
        )
    });
    let with_tls = listener("dns", free_address(), &[free_address()]) + tls::KEYS;
    let with_acme = listener("tcp", free_address(), &[free_address()])
        + &format!(
            "tls.acme = 'a.test'\n[acme.down]\ndirectory = 'https://{}'\nca = 'ca.crt'\n\
             accept_terms = true\nstate_directory = false",
            free_address()
        );
    let with_quic =
        listener("http", free_address(), &[free_address()]) + tls::KEYS + "http3 = true";
    // The fast path refuses this interface, so nothing is attached. Its metric is there anyway.
    let failing = free_address();
    let fast_path = "fast_path.interfaces = ['lo']".to_owned();
    let config = fast_path
        + &config.concat()
        + &with_quic
        + &with_tls
        + "answer_cache = true\n[cache.pages]"
        + &(pooled_listener("http", failing) + "label = 'failing'")
        + &(pool(&[free_address()]) + "health.expected_up = 1")
        + &with_acme;
    let balancer = tls::Authority::new().launch().start(&config);
    assert_eq!(get(failing, "/").status(), 502);
    until("the clock has been read", || balancer.upstream(clock.address)["stratum"] == 2);
    let (metrics, manual) = (get(balancer.admin, "/metrics").text(), page("docs/monitoring.md"));
    let real: BTreeSet<_> = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE evenkeel_")?.split(' ').next())
        .collect();
    let documented = manual
        .lines()
        .filter_map(|line| line.strip_prefix("| `evenkeel_")?.split('`').next())
        .collect();
    assert_eq!(real, documented);
    for file in ["config/monitoring/alerts.yaml", "config/monitoring/dashboard.json"] {
        let text = page(file);
        let names: Vec<_> = text
            .split(|character: char| !character.is_alphanumeric() && character != '_')
            .filter(|word| word.starts_with("evenkeel_"))
            .collect();
        assert!(names.len() > 10);
        for name in names {
            assert!(
                metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
                "{file}: {name}"
            );
        }
    }
    for reason in metrics.split("reason=\"").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(manual.contains(&format!("| `{reason}` |")), "{reason}");
    }
}

#[test]
fn the_shipped_schema_is_the_generated_one_and_explains_every_listener_key() {
    let printed = Process::run(evenkeel().arg("schema")).output();
    assert!(printed == page("config/evenkeel.schema.json"), "run `config/generate`");
    let schema: serde_json::Value = serde_json::from_str(&printed).unwrap();
    for (key, property) in schema["definitions"]["Listener"]["properties"].as_object().unwrap() {
        assert!(
            property["description"].is_string()
                || ["route", "site", "tls", "rate_limit"].contains(&key.as_str()),
            "{key}"
        );
    }
    assert_eq!(
        schema["definitions"]["Retry"]["properties"]["budget"]["description"],
        "The maximum number of retries, as a percentage of requests. Default: `20`."
    );
}

#[test]
fn every_command_has_examples_in_its_help_a_row_in_the_manual_and_completions() {
    let output = |arguments: &[&str]| Process::run(evenkeel().args(arguments)).output();
    let (help, manual, completions) =
        (output(&["--help"]), page("docs/operating.md"), output(&["completions", "bash"]));
    let listed =
        help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert_eq!(commands.len(), 16);
    for command in commands {
        let help = output(&[command, "--help"]);
        assert!(help.split("Examples:\n").nth(1).unwrap().contains(&format!("evenkeel {command}")));
        assert!(
            manual.contains(&format!("`evenkeel {command}"))
                && completions.contains(&format!("evenkeel,{command})")),
            "{command}"
        );
    }
}

#[test]
fn every_link_leads_to_a_file_and_to_a_heading_in_it() {
    let anchor = |heading: &str| -> String {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
    };
    let pages = files_in("docs").into_iter().filter(|path| path.extension().unwrap() == "md");
    let mut links = 0;
    for path in pages.chain([Path::new(env!("CARGO_MANIFEST_DIR")).join("README.md")]) {
        let text = fs::read_to_string(&path).unwrap();
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&file).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(
                file.exists() && (heading.is_empty() || has_heading()),
                "{target} in {}",
                path.display()
            );
            links += 1;
        }
    }
    assert!(links > 50);
}
