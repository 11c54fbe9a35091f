//! How processes find, trust and talk to each other.

pub mod blob_stream;
pub mod connection;
pub mod endpoint;
pub mod folder;
pub mod identity;
pub mod lock;
pub mod server_list;
pub mod system;
pub mod token;
pub mod unix;
