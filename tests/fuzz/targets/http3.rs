#![no_main]

evenkeel_fuzz::target!(http3, evenkeel::unstable::fuzz_checks::http3);
