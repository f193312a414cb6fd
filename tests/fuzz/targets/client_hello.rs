#![no_main]

evenkeel_fuzz::target!(client_hello, evenkeel::unstable::properties::client_hello);
