//! Holds the bundle and the catalog to the rules of `opm validate`, of the Operator Framework's
//! bundle validators and of OLM's package server. The tests run none of those programs.

use std::{collections::BTreeSet, fs};

use base64::{Engine, engine::general_purpose::STANDARD};
use fancy_regex::Regex;
use serde_json::{Value, json};

use crate::manifests::{CSV, file, yaml};

const CRD: &str = "config/olm/bundle/manifests/nginxlbs.yaml";

const CATALOG: &str = "config/olm/catalog/evenkeel/catalog.yaml";

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?";

const VERSION: &str = r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}(-[-.0-9A-Za-z]+)?";

/// An image reference with a tag or a digest.
const IMAGE: &str =
    r"([-.a-z0-9]+(:[0-9]+)?/)?[a-z0-9]+([-._/][a-z0-9]+)*(:\w[-.\w]{0,127}|@sha256:[0-9a-f]{64})";

/// Returns the documents of a YAML file that have `value` at `key`.
fn documents(path: &str, key: &str, value: &str) -> Vec<Value> {
    let all: Vec<Value> = serde_saphyr::from_multiple(&file(path)).unwrap();
    all.into_iter().filter(|document| document[key] == value).collect()
}

#[track_caller]
fn only(mut values: Vec<Value>) -> Value {
    assert_eq!(values.len(), 1, "{values:?}");
    values.remove(0)
}

fn catalog(schema: &str) -> Vec<Value> {
    documents(CATALOG, "schema", schema)
}

/// Returns the value of a property that the catalog's bundle must have exactly once.
#[track_caller]
fn property(kind: &str) -> Value {
    let bundle = only(catalog("olm.bundle"));
    let found = items(&bundle["properties"]).iter().filter(|property| property["type"] == kind);
    only(found.map(|property| property["value"].clone()).collect())
}

/// Returns an annotation of the bundle, by the end of its key.
fn annotation(key: &str) -> Value {
    let key = format!("operators.operatorframework.io.bundle.{key}.v1");
    yaml("config/olm/bundle/metadata/annotations.yaml")["annotations"][key].take()
}

#[track_caller]
fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
fn assert_matches(value: &Value, pattern: &str) {
    let whole = Regex::new(&format!("^(?:{pattern})$")).unwrap();
    assert!(whole.is_match(text(value)).unwrap(), "{value} does not match {pattern}");
}

/// Without this property the catalog serves no CSV, and the package server drops the package.
#[test]
fn the_catalog_has_the_metadata_that_opm_would_take_from_the_csv() {
    let csv = yaml(CSV);
    let (metadata, spec) = (&csv["metadata"], &csv["spec"]);
    let mut expected = json!({
        "annotations": metadata["annotations"],
        "labels": metadata["labels"],
        "apiServiceDefinitions": spec.get("apiservicedefinitions").cloned().unwrap_or_else(|| json!({})),
        "crdDescriptions": spec["customresourcedefinitions"],
    });
    for key in [
        "description",
        "displayName",
        "installModes",
        "keywords",
        "links",
        "maintainers",
        "maturity",
        "minKubeVersion",
        "nativeAPIs",
        "provider",
    ] {
        expected[key] = spec[key].clone();
    }
    expected.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    assert_eq!(property("olm.csv.metadata"), expected, "run `config/generate`");
}

#[test]
fn the_catalog_names_the_package_the_version_and_the_api_of_the_bundle() {
    let (csv, crd) = (yaml(CSV), yaml(CRD));
    let (package, bundle) = (only(catalog("olm.package")), only(catalog("olm.bundle")));
    let (name, version) = (&package["name"], &csv["spec"]["version"]);
    assert_matches(name, DNS_LABEL);
    assert_matches(version, VERSION);
    assert_eq!([&bundle["package"], &annotation("package")], [name; 2]);
    assert_eq!(bundle["name"], format!("{}.v{}", text(name), text(version)));
    assert_eq!(bundle["name"], csv["metadata"]["name"]);
    // OLM also uses the CSV's name as the value of a label.
    assert_matches(&bundle["name"], "[-.a-z0-9]{0,62}[a-z0-9]");
    assert_eq!(property("olm.package"), json!({ "packageName": name, "version": version }));
    assert_eq!(
        property("olm.gvk"),
        json!({
            "group": crd["spec"]["group"],
            "version": crd["spec"]["versions"][0]["name"],
            "kind": crd["spec"]["names"]["kind"],
        })
    );
}

#[test]
fn every_channel_has_the_bundle_as_its_head_and_the_default_has_a_recommended_name() {
    let (package, bundle) = (only(catalog("olm.package")), only(catalog("olm.bundle")));
    let (channels, mut names) = (catalog("olm.channel"), BTreeSet::new());
    for channel in &channels {
        assert_eq!(channel["package"], package["name"]);
        assert_eq!(channel["entries"], json!([{ "name": bundle["name"] }]));
        assert!(names.insert(text(&channel["name"])), "{channel} is a duplicate");
    }
    let default = &package["defaultChannel"];
    assert!(names.contains(text(default)));
    assert_matches(default, "(candidate|fast|stable).*");
    assert_eq!([&annotation("channels"), &annotation("channel.default")], [default; 2]);
}

#[test]
fn the_subscription_names_the_catalog_its_package_and_its_default_channel() {
    let [source, subscription] = ["CatalogSource", "Subscription"]
        .map(|kind| only(documents("config/olm/subscription.yaml", "kind", kind)));
    let package = only(catalog("olm.package"));
    assert_eq!(
        subscription["spec"],
        json!({
            "name": package["name"],
            "channel": package["defaultChannel"],
            "source": source["metadata"]["name"],
            "sourceNamespace": source["metadata"]["namespace"],
        })
    );
}

#[test]
fn the_related_images_are_valid_references_and_list_all_that_a_mirror_needs() {
    let (csv, bundle) = (yaml(CSV), only(catalog("olm.bundle")));
    let mut expected = items(&csv["spec"]["relatedImages"]).to_vec();
    let deployment = &csv["spec"]["install"]["spec"]["deployments"][0];
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    for image in [&container["image"], &csv["metadata"]["annotations"]["containerImage"]] {
        assert!(expected.iter().any(|related| related["image"] == *image), "{image}");
    }
    expected.push(json!({ "name": "", "image": bundle["image"] }));
    expected.sort_by(|left, right| text(&left["image"]).cmp(text(&right["image"])));
    assert_eq!(items(&bundle["relatedImages"]), expected.as_slice());
    for related in &expected {
        assert_matches(&related["image"], IMAGE);
    }
}

#[test]
fn the_bundle_has_the_registry_v1_layout_and_its_image_has_the_annotations_as_labels() {
    assert_eq!(
        ["mediatype", "manifests", "metadata"].map(annotation),
        ["registry+v1", "manifests/", "metadata/"]
    );
    let dockerfile = file("config/olm/bundle/Dockerfile");
    let labels = dockerfile.lines().filter_map(|line| line.strip_prefix("LABEL ")?.split_once('='));
    assert_eq!(
        labels.collect::<Value>(),
        yaml("config/olm/bundle/metadata/annotations.yaml")["annotations"]
    );

    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/config/olm/bundle/manifests");
    assert_eq!(fs::read_dir(directory).unwrap().count(), 2);
    assert_eq!(
        [CSV, CRD].map(|path| yaml(path)["apiVersion"].take()),
        ["operators.coreos.com/v1alpha1", "apiextensions.k8s.io/v1"]
    );
    // The validator warns at 85% of a ConfigMap's 1 MiB. It measures after gzip, so this is stricter.
    assert!(file(CSV).len() + file(CRD).len() < 1024 * 1024 * 85 / 100);
}

#[test]
fn the_csv_owns_the_bundles_crd_and_has_an_example_of_it() {
    let (csv, crd) = (yaml(CSV), yaml(CRD));
    let owned = only(items(&csv["spec"]["customresourcedefinitions"]["owned"]).to_vec());
    let version = only(items(&crd["spec"]["versions"]).to_vec());
    assert_eq!(
        [&owned["name"], &owned["version"], &owned["kind"]],
        [&crd["metadata"]["name"], &version["name"], &crd["spec"]["names"]["kind"]]
    );
    assert_matches(&owned["description"], ".+");

    let examples: Vec<Value> =
        serde_json::from_str(text(&csv["metadata"]["annotations"]["alm-examples"])).unwrap();
    let api_version = format!("{}/{}", text(&crd["spec"]["group"]), text(&version["name"]));
    assert!(!examples.is_empty());
    for example in &examples {
        assert_eq!(example["apiVersion"], api_version);
        assert_eq!(example["kind"], owned["kind"]);
    }
}

#[test]
fn every_descriptor_names_a_field_of_the_crd_whose_type_fits_its_widget() {
    let (csv, crd) = (yaml(CSV), yaml(CRD));
    let owned = &csv["spec"]["customresourcedefinitions"]["owned"][0];
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    for (part, descriptors) in [("spec", "specDescriptors"), ("status", "statusDescriptors")] {
        for descriptor in items(&owned[descriptors]) {
            let path = text(&descriptor["path"]);
            let field = &schema[part]["properties"][path];
            assert!(field.is_object(), "the CRD has no {part}.{path}");
            let widget = descriptor["x-descriptors"][0].as_str().unwrap_or_default();
            let expected = match widget.rsplit(':').next() {
                Some("booleanSwitch") => "boolean",
                Some("podCount") => "integer",
                Some("text") => "string",
                _ => continue,
            };
            assert_eq!(field["type"], expected, "{part}.{path}");
        }
    }
}

#[test]
fn the_csv_has_what_operator_hub_asks_for() {
    let csv = yaml(CSV);
    let (annotations, spec) = (&csv["metadata"]["annotations"], &csv["spec"]);
    assert_matches(&spec["displayName"], ".+");
    assert_matches(&spec["minKubeVersion"], VERSION);
    // The package server puts the provider's name into a label of the PackageManifest.
    assert_matches(&spec["provider"]["name"], DNS_LABEL);
    assert_matches(
        &annotations["capabilities"],
        "Basic Install|Seamless Upgrades|Full Lifecycle|Deep Insights|Auto Pilot",
    );
    assert_eq!(annotations["categories"], "Networking");

    let icon = only(items(&spec["icon"]).to_vec());
    assert_eq!(icon["mediatype"], "image/svg+xml");
    assert!(STANDARD.decode(text(&icon["base64data"])).unwrap().starts_with(b"<svg "));
    // A catalog takes the icon from its package, because `olm.csv.metadata` has none.
    assert_eq!(only(catalog("olm.package"))["icon"], icon);
}

#[test]
fn the_csv_installs_a_deployment_that_has_requests_and_may_not_create_crds() {
    let csv = yaml(CSV);
    let modes = items(&csv["spec"]["installModes"]);
    assert_eq!(
        modes.iter().map(|mode| text(&mode["type"])).collect::<Vec<_>>(),
        ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"]
    );
    assert!(modes.iter().any(|mode| mode["supported"] == true));

    let install = &csv["spec"]["install"];
    assert_eq!(install["strategy"], "deployment");
    let pod = &install["spec"]["deployments"][0]["spec"]["template"]["spec"];
    let requests = &pod["containers"][0]["resources"]["requests"];
    assert!(requests["cpu"].is_string() && requests["memory"].is_string());
    assert_eq!(pod["serviceAccountName"], install["spec"]["permissions"][0]["serviceAccountName"]);
    assert!(!install.to_string().contains("customresourcedefinitions"));
}
