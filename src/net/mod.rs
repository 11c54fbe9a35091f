//! How processes find, trust and talk to each other.

pub mod connection;
pub mod endpoint;
pub mod folder;
pub mod identity;
pub mod lock;
pub mod parcel;
pub mod roaming;
pub mod system;
pub mod token;
pub mod unix;
