//! The seed inputs of each parser, and the mutator that works on words.

use std::{fs, path::Path};

use fastrand::Rng;

/// Returns the seeds of the target `name`. `root` is the root of the repository.
pub fn seeds(root: &Path, name: &str) -> Vec<Vec<u8>> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap();
    let own = || read(&format!("tests/fuzz/inputs/{name}.txt"));
    match name {
        "nginx" => {
            let configs =
                files(&root.join("tests/peers/nginx"), "conf").map(|text| fill_placeholders(&text));
            let short = own().lines().map(as_config).collect::<Vec<_>>();
            configs.chain(examples(root, "nginx")).chain(short).map(String::into_bytes).collect()
        }
        "toml" => {
            let configs = files(&root.join("config/examples"), "toml");
            configs.chain(examples(root, "toml")).map(String::into_bytes).collect()
        }
        "resource" => {
            let samples = files(&root.join("config/samples"), "yaml").chain(examples(root, "yaml"));
            let resources = samples.filter(|text| text.contains("kind: NginxLB"));
            resources.map(String::into_bytes).chain(one_on_each_line(&own())).collect()
        }
        "handover" => {
            let released = read("src/server/handover/version_1.json");
            let messages = released.lines().map(|line| line.trim_end_matches(',').into());
            messages.chain(one_on_each_line(&own())).collect()
        }
        _ => one_on_each_line(&own()).collect(),
    }
}

/// Replaces, inserts or removes a word or a statement, taking new ones from `seeds`.
///
/// A config with random bytes changed is seldom valid syntax, so it would not reach the code behind
/// the parser.
pub fn reword(input: &[u8], seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let ends: &[u8] = rng.choice([&b" \n"[..], b";\n", b";{}\n", b" \n;=:/.$\"',"]).unwrap();
    let split = |bytes| <[u8]>::split_inclusive(bytes, |byte| ends.contains(byte)).collect();
    let (mut parts, donor): (Vec<_>, Vec<_>) = (split(input), split(rng.choice(seeds).unwrap()));
    let (at, mut new) = (rng.usize(..=parts.len()), rng.choice(donor).unwrap_or_default().to_vec());
    if rng.u8(..4) == 0 {
        new = [rng.choice(EDGE_CASES).unwrap().as_bytes(), &new[new.len().saturating_sub(1)..]]
            .concat();
    }
    match (rng.u8(..4), parts.get(at).copied()) {
        (0, Some(_)) => drop(parts.remove(at)),
        (1 | 2, Some([.., end])) => {
            new.pop();
            new.push(*end);
            parts[at] = &new;
        }
        _ => parts.insert(at, &new),
    }
    parts.concat()
}

/// Reads the files in `directory` that have `extension`, sorted by name.
fn files(directory: &Path, extension: &str) -> impl Iterator<Item = String> + use<> {
    let mut paths: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|own| own == extension));
    paths.sort();
    paths.into_iter().map(|path| fs::read_to_string(path).unwrap())
}

/// Returns the manual's code blocks in `language`.
fn examples(root: &Path, language: &str) -> Vec<String> {
    let manual: String = files(&root.join("docs"), "md").collect();
    let fence = format!("```{language}\n");
    manual.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// Replaces each `@NAME@` by a port, a path or an address.
fn fill_placeholders(config: &str) -> String {
    let ports = config.replace("@PORT_0@", "80").replace("@PORT_1@", "81").replace("@WWW@", "/www");
    let names = ["A", "B", "C", "DEAD", "TCP_A", "TCP_B", "UDP_A", "UDP_B"];
    names.iter().zip(1..).fold(ports, |text, (name, port)| {
        text.replace(&format!("@{name}@"), &format!("192.0.2.1:{port}"))
    })
}

/// Expands a one-line seed into a config with one directive on each line.
fn as_config(line: &str) -> String {
    line.replace("; ", ";\n").replace("{ ", "{\n").replace("<include>", "\x0c") + "\n"
}

/// Returns the seeds of a file that has one on each line, between comments.
fn one_on_each_line(text: &str) -> impl Iterator<Item = Vec<u8>> {
    text.lines().filter(|line| !line.starts_with("# ")).map(unescaped)
}

/// Decodes a seed, in which `%` and two hex digits stand for a byte, and `%%` for `%`.
fn unescaped(line: &str) -> Vec<u8> {
    percent_encoding::percent_decode_str(&line.replace("%%", "%25")).collect()
}

#[rustfmt::skip]
const EDGE_CASES: &[&str] = &[
    "", "\"\"", "' '", "0", "-1", "65536", "4294967295", "18446744073709551615", "é", "$", "${", "${a}", "$$", "$(", "\\",
    "..", "%2e", "(", ")", "~", "*", "@", "[]", "{}", "off", "false", "\u{7f}", "\u{2028}", "\t", "\r",
];
