//! Compiles `kernels/*.cu` for the CPU, with a table that finds each kernel by name.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../kernels");
    // The simulator's threads outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcurail_sim.so");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut build = cc::Build::new();
    let (mut declarations, mut table) = (String::new(), String::new());
    for entry in fs::read_dir("../../kernels")? {
        let path = entry?.path();
        let Some(file) = path.file_name().and_then(|name| name.to_str()) else { continue };
        if !file.ends_with(".cu") {
            continue;
        }
        let mut unit = format!("#include \"{file}\"\n");
        for text in fs::read_to_string(&path)?.split("\nKERNEL ").skip(1) {
            let kernel = Kernel::parse(text).ok_or(format!("{file}: cannot read a KERNEL line"))?;
            let Kernel { name, follows_pointers, .. } = kernel;
            unit += &kernel.adapters();
            writeln!(declarations, "fn run_{name}(arguments: Arguments);")?;
            writeln!(declarations, "fn duration_of_{name}(arguments: Arguments) -> u64;")?;
            writeln!(
                table,
                "Builtin {{ name: {name:?}, run: run_{name}, duration: duration_of_{name}, \
                 parameters: {}, follows_pointers: {follows_pointers} }},",
                kernel.parameters.len()
            )?;
        }
        let generated = out.join(format!("{file}.c"));
        fs::write(&generated, unit)?;
        build.file(generated);
    }
    fs::write(
        out.join("builtins.rs"),
        format!(
            "unsafe extern \"C\" {{\n{declarations}}}\nconst BUILTINS: &[Builtin] = &[\n{table}];\n"
        ),
    )?;
    build.include("../../kernels").opt_level(3).flag("-fno-strict-aliasing").compile("kernels");
    Ok(())
}

struct Kernel<'a> {
    name: &'a str,
    /// The type and name of each.
    parameters: Vec<(&'a str, &'a str)>,
    duration: &'a str,
    follows_pointers: bool,
}

impl<'a> Kernel<'a> {
    /// `text` runs from the kernel's name to the next kernel.
    fn parse(text: &'a str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?;
        let (list, body) = rest.split_once(')')?;
        let parameters = list
            .split(',')
            .map(str::trim)
            .filter(|parameter| !matches!(*parameter, "" | "void"))
            .map(|parameter| Some(parameter.split_at(parameter.rfind([' ', '*'])? + 1)))
            .collect::<Option<_>>()?;
        let duration = match body.split_once("TAKES(") {
            Some((_, expression)) => expression.split_once(");")?.0,
            None => "0",
        };
        Some(Self {
            name,
            parameters,
            duration,
            follows_pointers: body.contains("FOLLOWS_POINTERS"),
        })
    }

    /// C functions that take the arguments as `cuLaunchKernel` does.
    fn adapters(&self) -> String {
        let Self { name, duration, .. } = self;
        let (mut unpack, mut pass) = (String::from("(void)arguments_;"), Vec::new());
        for (index, (kind, parameter)) in self.parameters.iter().enumerate() {
            let value = format!("*({kind} *)arguments_[{index}]");
            unpack += &format!(" {kind} {parameter} = {value}; (void){parameter};");
            pass.push(value);
        }
        format!(
            "void run_{name}(void *const *arguments_) {{ (void)arguments_; {name}({}); }}\n\
             u64 duration_of_{name}(void *const *arguments_) {{ {unpack} return {duration}; }}\n",
            pass.join(", ")
        )
    }
}
