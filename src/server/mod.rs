//! The server's services: all that it does besides scheduling and storing. The actors in `src/actors/` call on them.

pub mod admission;
pub mod auth;
pub mod autoscale;
pub mod cluster;
pub mod disk_space;
pub mod doctor;
pub mod greetings;
pub mod keyed_mutex;
pub mod listener;
pub mod logins;
pub mod metrics;
pub mod node_connections;
pub mod raft;
pub mod readers;
pub mod requests;
pub mod retention;
pub mod staging_allowance;
pub mod staging_gc;
pub mod stats;
pub mod steps;
pub mod traffic;
pub mod tunnels;
pub mod user_helpers;
pub mod watches;
