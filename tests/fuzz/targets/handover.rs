#![no_main]

evenkeel_fuzz::target!(handover, evenkeel::unstable::fuzz_checks::handover);
