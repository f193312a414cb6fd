#![no_main]

evenkeel_fuzz::target!(dns, evenkeel::unstable::properties::dns);
