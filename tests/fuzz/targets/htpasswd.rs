#![no_main]

evenkeel_fuzz::target!(htpasswd, evenkeel::unstable::properties::htpasswd);
