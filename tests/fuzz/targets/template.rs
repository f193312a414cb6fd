#![no_main]

evenkeel_fuzz::target!(template, evenkeel::unstable::properties::template);
