//! dunlin beside real schedulers, and under their real clients: `cargo test --test compatibility -- --ignored`.
//! They need root, Slurm, Grid Engine, and the programs of tests/requirements.txt.

#[path = "../common/mod.rs"]
mod common;

mod differential;
mod peer;
mod pools;
mod workflows;
