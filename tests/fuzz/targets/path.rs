#![no_main]

evenkeel_fuzz::target!(path, evenkeel::unstable::properties::path);
