#![no_main]

evenkeel_fuzz::target!(headers, evenkeel::unstable::fuzz_checks::headers);
