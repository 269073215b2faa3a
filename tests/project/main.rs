//! Checks of the repository itself, which need no driver.

mod docs;
