//! The fuzzers' properties, held against a fixed series of changes to their seeds.

#![allow(clippy::unwrap_used, clippy::panic, reason = "that is how tests fail")]

#[path = "fuzz/inputs/mod.rs"]
mod inputs;

use std::{io::Write, panic, path::Path};

use evenkeel::unstable::fuzz_checks;
use fastrand::Rng;
use flate2::{Compression, write::DeflateEncoder};

#[test]
fn an_nginx_conf_becomes_a_config_that_survives_printing_or_a_report() {
    holds("nginx", fuzz_checks::nginx, 1500);
}

#[test]
fn a_toml_file_survives_printing_or_each_problem_has_its_place() {
    holds("toml", fuzz_checks::toml, 1500);
}

#[test]
fn a_template_reads_the_same_when_written_out_again() {
    holds("template", fuzz_checks::template, 5000);
}

#[test]
fn a_decoded_path_has_no_way_up_and_decodes_to_itself() {
    holds("path", fuzz_checks::path, 5000);
}

#[test]
fn no_password_file_takes_a_password_that_is_not_in_it() {
    holds("htpasswd", fuzz_checks::htpasswd, 100);
}

#[test]
fn a_dns_question_is_read_as_hickory_reads_it() {
    holds("dns", fuzz_checks::dns, 5000);
}

#[test]
fn hyper_reads_the_http_that_we_forward_as_the_same_messages() {
    holds("http", fuzz_checks::http, 3000);
}

#[cfg(feature = "http3")]
#[test]
fn an_http3_stream_reads_the_same_in_any_pieces_and_its_fields_survive_encoding() {
    holds("http3", fuzz_checks::http3, 5000);
}

#[test]
fn no_ntp_packet_is_both_a_request_and_a_reply() {
    holds("ntp", fuzz_checks::ntp, 5000);
}

#[test]
fn a_proxy_header_survives_any_cut_and_being_passed_on() {
    holds("proxy_protocol", fuzz_checks::proxy_protocol, 5000);
}

#[test]
fn a_tls_hello_is_read_as_rustls_reads_it() {
    holds("client_hello", fuzz_checks::client_hello, 5000);
}

#[test]
fn fastcgi_records_includes_and_replacements_read_the_same_in_any_pieces() {
    holds("responses", fuzz_checks::responses, 3000);
}

#[test]
fn an_ssi_page_is_the_same_in_any_pieces_and_a_false_branch_shows_nothing() {
    holds("ssi", fuzz_checks::ssi, 2000);
}

#[test]
fn gunzip_gives_the_same_body_in_any_pieces_and_fails_if_it_is_cut_short() {
    holds("gunzip", fuzz_checks::gunzip, 1000);
}

/// This input is not a seed, because its variations would take too long.
#[test]
fn gunzip_splits_a_highly_compressed_body_into_bounded_frames() {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&vec![0; 1 << 20]).unwrap();
    fuzz_checks::gunzip(&encoder.finish().unwrap());
}

#[test]
fn the_messages_of_a_handover_and_a_forwarded_datagram_survive_being_sent_on() {
    holds("handover", fuzz_checks::handover, 3000);
}

#[test]
fn an_admin_query_survives_encoding_and_no_parameter_of_it_is_ignored() {
    holds("admin", fuzz_checks::admin, 3000);
}

#[test]
fn header_values_survive_being_written_again_and_a_private_response_is_never_stored() {
    holds("headers", fuzz_checks::headers, 3000);
}

#[test]
fn lists_survive_being_written_again_and_no_damaged_file_of_a_cache_or_of_acme_is_used() {
    holds("files", fuzz_checks::files, 3000);
}

#[test]
fn a_certificate_survives_pem_and_its_name_cannot_pose_as_another() {
    holds("certificates", fuzz_checks::certificates, 1500);
}

#[cfg(feature = "controller")]
#[test]
fn a_resource_becomes_a_config_that_survives_printing_and_its_fragment_names_no_file() {
    holds("resource", fuzz_checks::resource, 500);
}

/// Checks `property` for each seed as it is, and for so many `variations` of the seeds.
fn holds(name: &str, property: fn(&[u8]), variations: usize) {
    let seeds = inputs::seeds(Path::new(env!("CARGO_MANIFEST_DIR")), name);
    let mut rng = Rng::with_seed(1);
    let varied = (0..variations).map(|_| {
        let mut input = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.u8(1..3) {
            if input.is_empty() || rng.bool() {
                input = inputs::reword(&input, &seeds, &mut rng);
            } else {
                let at = rng.usize(..input.len());
                input[at] ^= 1 << rng.u8(..8);
            }
        }
        input
    });
    for input in seeds.iter().cloned().chain(varied) {
        let outcome = panic::catch_unwind(|| property(&input));
        assert!(outcome.is_ok(), "for the input {}", input.escape_ascii());
    }
}
