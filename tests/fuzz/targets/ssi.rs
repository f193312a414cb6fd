#![no_main]

evenkeel_fuzz::target!(ssi, evenkeel::unstable::fuzz_checks::ssi);
