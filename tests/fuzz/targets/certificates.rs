#![no_main]

evenkeel_fuzz::target!(certificates, evenkeel::unstable::fuzz_checks::certificates);
