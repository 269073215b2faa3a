//! Links the library so that it passes for the driver, and depends on the real one by another name.

use std::path::PathBuf;
use std::{env, fs};

/// `curail_protocol::DRIVER_LINK`, without its prefix and suffix.
const DRIVER: &str = "curail_driver";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The linker needs a file of that name, and an empty library will do.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("empty.c"), "int curail_driver;\n")?;
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.current_dir(&out).args(["-shared", "-nostdlib", "empty.c", "-o"]);
    if !compiler.arg(format!("lib{DRIVER}.so")).status()?.success() {
        return Err("the C compiler cannot make a shared library".into());
    }
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-L{}", out.display());
    // A name that this library lacks is then found in the real driver, by the loader and by `dlsym`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--no-as-needed,-l{DRIVER},-rpath,$ORIGIN");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    Ok(())
}
