//! Sets how the shared library is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `curail run` gives the file this name, and its stand-ins for NVIDIA's runtime refer to it so.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libcudart_sim.so");
}
