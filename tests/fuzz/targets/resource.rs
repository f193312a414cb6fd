#![no_main]

evenkeel_fuzz::target!(resource, evenkeel::unstable::fuzz_checks::resource);
