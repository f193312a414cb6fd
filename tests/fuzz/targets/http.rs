#![no_main]

evenkeel_fuzz::target!(http, evenkeel::unstable::properties::http);
