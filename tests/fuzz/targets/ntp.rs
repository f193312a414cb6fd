#![no_main]

evenkeel_fuzz::target!(ntp, evenkeel::unstable::properties::ntp);
