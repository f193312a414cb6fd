#![no_main]

evenkeel_fuzz::target!(toml, evenkeel::unstable::properties::toml);
