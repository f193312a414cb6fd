#![no_main]

evenkeel_fuzz::target!(gunzip, evenkeel::unstable::fuzz_checks::gunzip);
