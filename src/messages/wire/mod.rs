//! What crosses a socket, and its codec.
//!
//! bincode is not self-describing: any change to a type that crosses a socket needs a new [`codec::PROTOCOL`].

pub mod client;
pub mod codec;
pub mod compat_listing;
pub mod hello;
pub mod helper;
pub mod node;
pub mod raft;
pub mod runner;
pub mod tunnel;
