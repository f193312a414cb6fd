#![no_main]

evenkeel_fuzz::target!(admin, evenkeel::unstable::fuzz_checks::admin);
