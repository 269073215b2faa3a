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

    /// The functions whose call sites a race report or a trace can name.
    const SITED: &str = "stream_create stream_synchronize host_function event_synchronize \
        buffer_create buffer_create_pitched buffer_create_array range_synchronize upload download \
        copy snapshot fill upload_2d download_2d copy_2d upload_3d download_3d copy_3d upload_batch \
        download_batch copy_batch map attach prefetch launch launch_raw scope_begin scope_end \
        pipeline_create pipeline_acquire slot_upload slot_upload_planes slot_map slot_upload_mapped \
        slot_submit pipeline_receive pipeline_receive_mapped process replay context_synchronize \
        upload_file download_file upload_async download_async";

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
        for name in SITED.split_whitespace().map(|name| format!("curail_{name}")) {
            let start = format!("\ncurail_status {name}(");
            let list = declarations.split_once(&start).and_then(|(_, rest)| rest.split_once(");"));
            let (list, _) = list.ok_or(format!("{name} is not declared"))?;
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
