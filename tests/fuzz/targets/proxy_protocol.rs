#![no_main]

evenkeel_fuzz::target!(proxy_protocol, evenkeel::unstable::properties::proxy_protocol);
