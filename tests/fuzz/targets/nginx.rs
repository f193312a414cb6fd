#![no_main]

evenkeel_fuzz::target!(nginx, evenkeel::unstable::properties::nginx);
