//! Whole jobs, with a thread for each rank.

mod job;
mod moves;
mod steps;
