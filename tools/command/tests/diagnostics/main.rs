//! The race check, the trace, and the `curail` command.

mod command;
mod lab;

mod check;
mod doctor;
mod explain_causes;
mod explain_files;
mod explain_judgement;
mod explain_nsight;
mod explain_profiles;
mod trace;
