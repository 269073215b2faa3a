//! Generates `curail.h` in `OUT_DIR`, under the `header` feature. `make header` copies it from there.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "header")]
    header::generate()?;
    Ok(())
}

#[cfg(feature = "header")]
mod header {
    use std::error::Error;
    use std::fmt::Write;
    use std::path::Path;
    use std::{env, fs};

    type Result<T> = std::result::Result<T, Box<dyn Error>>;

    /// Every function that returns a status notes its call site, unless its name has one of these words.
    /// Such a function does no work, so no race report or trace can name it.
    const UNSITED: [&str; 12] = [
        "get", "set", "destroy", "borrow", "inspect", "driver", "device", "module", "kernel",
        "check", "trace", "count",
    ];

    pub fn generate() -> Result<()> {
        println!("cargo::rerun-if-changed=src/capi");
        let mut prologue = fs::read_to_string("src/capi/header/prologue.h")?;
        for part in ["MAJOR", "MINOR", "PATCH"] {
            let number = env::var(format!("CARGO_PKG_VERSION_{part}"))?;
            prologue = prologue.replace(&format!("@{part}@"), &number);
        }
        let mut generated = Vec::new();
        cbindgen::Builder::new()
            .with_config(cbindgen::Config::from_file("src/capi/header/cbindgen.toml")?)
            .with_src("src/capi/mod.rs")
            .generate()?
            .write(&mut generated);
        let declarations = fold_short_comments(&String::from_utf8(generated)?);
        let helpers = fs::read_to_string("src/capi/header/helpers.h")?
            .replace("@SITED@", &site_macros(&declarations)?);
        let header = format!("{prologue}\n{}\n\n{helpers}", declarations.trim());
        Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("curail.h"), header)?)
    }

    /// Puts each comment of one line on one line, where cbindgen takes three.
    fn fold_short_comments(text: &str) -> String {
        let lines: Vec<&str> = text.lines().collect();
        let (mut folded, mut rest) = (String::new(), lines.as_slice());
        while let [line, after @ ..] = rest {
            folded += line;
            rest = match after {
                [only, end, after @ ..] if line.trim() == "/**" && end.trim() == "*/" => {
                    folded.extend([only.trim().trim_start_matches('*'), " */"]);
                    after
                }
                _ => after,
            };
            folded.push('\n');
        }
        folded
    }

    fn site_macros(declarations: &str) -> Result<String> {
        let mut macros = String::new();
        for declaration in declarations.split("\ncurail_status ").skip(1) {
            let parts = declaration.split_once(");").and_then(|(start, _)| start.split_once('('));
            let (name, list) = parts.ok_or("a declaration has no parameter list")?;
            if name.split('_').any(|word| UNSITED.contains(&word)) {
                continue;
            }
            let parameters: Vec<&str> = list.split(',').map(str::trim).collect();
            let names: Vec<&str> =
                parameters.iter().filter_map(|text| text.rsplit([' ', '*']).next()).collect();
            let mut line = format!("CURAIL_SITED_({name}, ({})", names.join(", "));
            for parameter in parameters {
                if line.len() + parameter.len() > 96 {
                    writeln!(macros, "{line},")?;
                    line = format!("              {parameter}");
                } else {
                    write!(line, ", {parameter}")?;
                }
            }
            writeln!(macros, "{line})")?;
            let call = format!("{name}_at_(__FILE__, __LINE__, __VA_ARGS__)");
            let gap = if 2 * name.len() > 46 { "\\\n    " } else { "" };
            writeln!(macros, "#define {name}(...) {gap}{call}\n")?;
        }
        Ok(format!("{}\n", macros.trim_end()))
    }
}
