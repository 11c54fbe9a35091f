//! Answers to questions about the Queue. They read its parts, and change nothing that scheduling goes by.

mod demand;
mod filter_report;
mod invariants;
mod listings;
mod why;
