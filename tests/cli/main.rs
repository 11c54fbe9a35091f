//! dunlin as a user meets it: the real binary, with real processes.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod api;
mod bad_input;
mod condor;
mod configuration;
mod control;
mod daemons;
mod damage;
mod doctor;
mod durability;
mod events;
mod following;
mod graphs;
mod gridengine;
mod guide;
mod history;
mod interactive;
mod launching;
mod limits;
mod listings;
mod mistakes;
mod nodes;
mod output;
mod parallel;
mod pbs;
mod policy;
mod pools;
mod reservations;
mod resources;
mod running;
mod scale;
mod scheduling;
mod scripts;
mod servers;
mod sick_nodes;
mod slurm;
mod sql;
mod staging;
mod steps;
mod sweeps;
mod terminal;
mod top;
mod web;
