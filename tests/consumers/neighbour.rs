//! Another static library made from Rust, for a C program to link beside `libcurail.a`.

/// Unwinds, which needs the parts of the standard library that two such libraries both have.
#[unsafe(no_mangle)]
pub extern "C" fn neighbour_survives_a_panic() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}
