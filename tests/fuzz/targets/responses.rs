#![no_main]

evenkeel_fuzz::target!(responses, evenkeel::unstable::fuzz_checks::responses);
