//! What crosses a socket, and its codec.
//!
//! Before changing any of these types, read the rules in [`version`].

pub mod client;
pub mod codec;
pub mod compat_listing;
pub mod hello;
pub mod helper;
pub mod node;
pub mod raft;
pub mod runner;
pub mod tunnel;
pub mod version;
