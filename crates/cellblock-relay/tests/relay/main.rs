//! The relay and the proxy, against servers that each test starts on loopback.

mod cache;
mod egress;
mod index;
mod origin;
mod relay;
mod rules;
mod sources;
