//! The manual agrees with the checkout: its code, its links and its tables.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Blocks in these languages are commands, settings or output. Any other is code.
const NOT_CODE: [&str; 4] = ["sh", "console", "text", "toml"];

/// Runs a check that gives its complaints, if there is a checkout to read.
#[allow(clippy::explicit_write, reason = "the harness would capture `eprintln!`")]
fn check(complaints: impl FnOnce() -> Vec<String>) {
    if !Path::new(ROOT).join("docs").is_dir() {
        let thread = std::thread::current();
        let test = thread.name().unwrap_or_default();
        return writeln!(std::io::stderr(), "SKIPPED {test}: there is no checkout").unwrap();
    }
    let complaints = complaints();
    assert!(complaints.is_empty(), "\n{}\n", complaints.join("\n"));
}

fn read(path: impl AsRef<Path>) -> String {
    let path = Path::new(ROOT).join(path);
    fs::read_to_string(&path).unwrap_or_else(|why| panic!("{}: {why}", path.display()))
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let nested = paths.flat_map(|p| if p.is_dir() { files(&p, extension) } else { vec![p] });
    nested.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

/// The complaints about every page, each after its page's name.
fn on_each_page(complaints: impl Fn(&Path, &Page) -> Vec<String>) -> Vec<String> {
    let root = Path::new(ROOT);
    let mut all = Vec::new();
    let readme = Some(root.join("README.md")).filter(|path| path.exists());
    for path in files(&root.join("docs"), "md").into_iter().chain(readme) {
        let name = path.strip_prefix(root).unwrap().display();
        let found = complaints(&path, &Page::parse(&read(&path)));
        all.extend(found.iter().map(|complaint| format!("{name}: {complaint}")));
    }
    all
}

#[derive(Default)]
struct Page {
    prose: Vec<String>,
    blocks: Vec<Block>,
}

struct Block {
    line: usize,
    language: String,
    from: Option<String>,
    code: Vec<String>,
}

impl Page {
    fn parse(text: &str) -> Self {
        let mut page = Self::default();
        let mut lines = text.lines().zip(1..);
        let mut previous = "";
        while let Some((text, line)) = lines.next() {
            if let Some(language) = text.trim().strip_prefix("```") {
                let from =
                    previous.strip_prefix("<!-- from: ").and_then(|s| s.strip_suffix(" -->"));
                let code = lines.by_ref().map(|(text, _)| text.to_owned());
                let code = code.take_while(|text| text.trim() != "```").collect();
                let (language, from) = (language.into(), from.map(Into::into));
                page.blocks.push(Block { line, language, from, code });
            } else {
                page.prose.push(text.into());
            }
            previous = text.trim();
        }
        page
    }

    fn links(&self) -> impl Iterator<Item = &str> {
        let starts = self.prose.iter().flat_map(|line| line.split("](").skip(1));
        starts.filter_map(|rest| rest.split([')', ' ']).next())
    }

    /// As GitHub derives them from the headings.
    fn anchors(&self) -> impl Iterator<Item = String> {
        self.prose.iter().filter(|line| line.starts_with('#')).map(|heading| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
        })
    }
}

/// Whether `code` is lines of `source`, but for one indentation and for marked gaps.
fn is_excerpt(code: &[impl AsRef<str>], source: &str) -> bool {
    let code: Vec<&str> = code.iter().map(AsRef::as_ref).collect();
    let is_gap = |line: &&str| ["/* ... */", "// ...", "# ..."].contains(&line.trim());
    let pieces: Vec<_> = code.split(is_gap).filter(|piece| !piece.is_empty()).collect();
    let source: Vec<&str> = source.lines().collect();
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let shifts: BTreeSet<_> = source.iter().map(|line| indentation(line)).collect();
    let occurs_at = |shift: usize| {
        let same = |(ours, theirs): (&&str, &&str)| {
            ours.trim() == theirs.trim()
                && (ours.is_empty() || indentation(ours) + shift == indentation(theirs))
        };
        let mut rest = &source[..];
        pieces.iter().all(|piece| {
            let at = rest.windows(piece.len()).position(|run| piece.iter().zip(run).all(same));
            at.inspect(|at| rest = &rest[at + piece.len()..]).is_some()
        })
    };
    !pieces.is_empty() && shifts.into_iter().any(occurs_at)
}

fn flaw_of_block(block: &Block) -> Option<String> {
    match &block.from {
        None if NOT_CODE.contains(&&*block.language) => None,
        None => Some(format!("needs <!-- from: path --> before it, or one of {NOT_CODE:?}")),
        Some(from) => match fs::read_to_string(Path::new(ROOT).join(from)) {
            Ok(source) if is_excerpt(&block.code, &source) => None,
            Ok(_) => Some(format!("is not an excerpt of {from}")),
            Err(why) => Some(format!("is from {from}: {why}")),
        },
    }
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let has_anchor = || Page::parse(&read(&target)).anchors().any(|found| found == anchor);
    target.exists() && (anchor.is_empty() || has_anchor())
}

/// The names in `text` that follow `before` and start with `prefix`.
fn names(text: &str, before: &str, prefix: &str) -> BTreeSet<String> {
    let in_name = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
    let starts = text.split(before).skip(1).filter(|rest| rest.starts_with(prefix));
    starts.filter_map(|rest| rest.split(|c| !in_name(c)).next().map(Into::into)).collect()
}

fn missing_from_the_reference(names: BTreeSet<String>) -> Vec<String> {
    assert!(!names.is_empty(), "the search for names has gone stale");
    let reference = read("docs/reference.md");
    let missing = names.iter().filter(|name| !reference.contains(&format!("| `{name}` |")));
    missing.map(|name| format!("docs/reference.md has no row for {name}")).collect()
}

#[test]
fn every_code_block_is_an_excerpt_of_a_program() {
    let complain = |block: &Block| {
        flaw_of_block(block).map(|flaw| format!("the block on line {} {flaw}", block.line))
    };
    check(|| on_each_page(|_, page| page.blocks.iter().filter_map(complain).collect()));
}

#[test]
fn every_relative_link_resolves() {
    check(|| {
        on_each_page(|path, page| {
            let broken = page.links().filter(|link| !link.contains("://") && !resolves(path, link));
            broken.map(|link| format!("{link} leads nowhere")).collect()
        })
    });
}

#[test]
fn every_environment_variable_is_in_the_reference() {
    check(|| {
        let code: String = files(&Path::new(ROOT).join("src"), "rs").iter().map(read).collect();
        let readers = ["setting(\"", "switch(\"", "var(\"", "var_os(\""];
        missing_from_the_reference(
            readers.iter().flat_map(|r| names(&code, r, "CURAIL_")).collect(),
        )
    });
}

#[test]
fn every_status_is_in_the_reference() {
    check(|| missing_from_the_reference(names(&read("include/curail.h"), "  ", "CURAIL_ERROR_")));
}

#[test]
fn an_excerpt_may_differ_only_by_indentation_and_gaps() {
    let source = "f() {\n    a;\n\n    if (b)\n        c;\n    d;\n}\n";
    assert!(is_excerpt(&["a;", "", "if (b)", "    c;"], source));
    assert!(is_excerpt(&["a;", "/* ... */", "d;"], source));
    for wrong in [&["a;", "d;"][..], &["if (b)", "c;"], &["d;", "// ...", "a;"], &["a"], &[]] {
        assert!(!is_excerpt(wrong, source), "{wrong:?}");
    }
}
