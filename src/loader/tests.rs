use super::ConfigInput;
use crate::config::UsedBy;

#[test]
fn every_sample_nginx_conf_and_resource_loads_the_same_from_its_printed_toml() {
    let mut patterns = vec!["tests/compatibility/fixtures/import/*.conf"];
    if cfg!(feature = "controller") {
        patterns.push("tests/compatibility/fixtures/resources/*/resource.yaml");
        patterns.extend([
            "config/samples/dns.yaml",
            "config/samples/http.yaml",
            "config/samples/ntp.yaml",
            "config/samples/services.yaml",
        ]);
    }
    for pattern in patterns {
        let paths: Vec<_> = glob::glob(pattern).unwrap().map(Result::unwrap).collect();
        assert!(!paths.is_empty(), "no file matches {pattern}");
        for path in paths {
            let input = ConfigInput::from_path(&path);
            let config = input.read().unwrap().parse(UsedBy::Binary).unwrap();
            let text = input.print(&config).unwrap();
            let printed = ConfigInput::from_path("printed.toml".as_ref());
            let source = printed.with_contents(text.clone().into()).unwrap();
            assert!(
                source.parse(UsedBy::Binary) == Ok(config),
                "{} is printed as:\n{text}",
                path.display()
            );
        }
    }
}
