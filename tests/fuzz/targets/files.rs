#![no_main]

evenkeel_fuzz::target!(files, evenkeel::unstable::fuzz_checks::files);
