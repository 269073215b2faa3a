//! Fatbins, and input that is damaged, too large or too deep.

use std::time::{Duration, Instant};

use curail_ptx::footprint::Program;
use curail_ptx::image::{FATBIN_MAGIC, find_ptx, is_whole};
use curail_ptx::link::Code;
use curail_ptx::tree::{LARGEST_MODULE, Module};

const TESTING: &str = include_str!("../../../kernels/testing.ptx");
const HEADER: &str = ".version 7.0 .target sm_70 ";
const PTX: u8 = 1;
const CUBIN: u8 = 2;

/// With an `unpacked` size, the payload is compressed in the way that the flags say.
fn member(kind: u8, architecture: u8, payload: &[u8], (flags, unpacked): (u64, u64)) -> Vec<u8> {
    let mut header = [0; 64];
    (header[0], header[4], header[28]) = (kind, 64, architecture);
    header[16..20].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    for (at, value) in [(8, payload.len() as u64), (40, flags), (56, unpacked)] {
        header[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
    [&header[..], payload].concat()
}

fn fatbin(members: &[Vec<u8>]) -> Vec<u8> {
    let members = members.concat();
    [&FATBIN_MAGIC[..], &[1, 0, 16, 0], &(members.len() as u64).to_le_bytes(), &members].concat()
}

fn texts(image: &[u8], architecture: u32) -> Vec<String> {
    find_ptx(image, architecture).iter().filter_map(|ptx| ptx.unpack()).collect()
}

fn compressed() -> [Vec<u8>; 2] {
    let zstd = ruzstd::encoding::compress_to_vec(
        TESTING.as_bytes(),
        ruzstd::encoding::CompressionLevel::Fastest,
    );
    let size = TESTING.len() as u64;
    [(lz4_flex::compress(TESTING.as_bytes()), 0x2000), (zstd, 0x8000)]
        .map(|(bytes, flag)| fatbin(&[member(PTX, 70, &bytes, (flag, size))]))
}

/// Reads every function in every way that there is, and returns how many could be read.
fn read_all(text: String) -> Result<usize, curail_ptx::Error> {
    let code = Code { files: vec![Module::parse(text)?] };
    code.functions().try_for_each(|(item, function)| {
        code.files[0].body(function).map(|_| _ = Program::of(&code, item))
    })?;
    Ok(code.functions().count())
}

#[test]
fn a_fatbin_gives_the_newest_ptx_that_is_not_too_new_or_else_the_oldest() {
    let members = [(PTX, 53, "old"), (CUBIN, 90, "cubin"), (PTX, 80, "near"), (PTX, 100, "new")];
    let image = fatbin(
        &members
            .map(|(kind, architecture, text)| member(kind, architecture, text.as_bytes(), (0, 0))),
    );
    assert_eq!(
        [30, 53, 90, 120].map(|gpu| texts(&image, gpu).concat()),
        ["old", "old", "near", "new"]
    );
    let cut = &image[..image.len() - 1];
    assert!(is_whole(&image) && !is_whole(cut) && texts(cut, 90).is_empty());
}

#[test]
fn compressed_ptx_is_unpacked() {
    compressed().iter().for_each(|image| assert_eq!(texts(image, 90), [TESTING]));
}

#[test]
fn a_damaged_fatbin_never_panics_or_asks_for_much_memory() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for image in compressed() {
        for _ in 0..1500 {
            let mut damaged = image.clone();
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { 96 } else { image.len() };
                damaged[random.usize(4..reach)] = if random.bool() { 255 } else { random.u8(..) };
            }
            let found = texts(&damaged, 90);
            assert!(found.iter().all(|text| text.len() < 255 * image.len()));
            refused += usize::from(found.is_empty());
        }
    }
    assert!(refused > 500, "{refused}");
}

#[test]
fn damaged_ptx_is_read_or_refused_with_a_line() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(2), 0);
    let pieces = [
        "{",
        "}",
        "[",
        "]",
        "(",
        ")",
        ";",
        ",",
        "\"",
        "/*",
        "<",
        "-",
        "@",
        "!",
        "=",
        ":",
        ".reg",
        ".align 3",
        "0f",
        "99999999999999999999",
        "\n",
        "é",
    ];
    for _ in 0..3000 {
        let mut text = TESTING.to_owned();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(200..TESTING.len() - 100);
            let end = at + random.usize(..12);
            if text.is_char_boundary(at) && text.is_char_boundary(end) {
                text.replace_range(at..end, random.choice(pieces).unwrap());
            }
        }
        let lines = text.lines().count() as u32;
        refused += usize::from(
            read_all(text)
                .inspect_err(|error| assert!((1..=lines + 1).contains(&error.line), "{error:?}"))
                .is_err(),
        );
    }
    assert!((1000..3000).contains(&refused), "{refused}");
}

#[test]
fn input_past_a_limit_is_refused_at_once() {
    let deep = |open: &str| open.repeat(100_000);
    for (text, words) in [
        (format!(".entry k() {}", deep("{")), "nested"),
        (format!(".entry k() {{ mov.u32 r, {}; }}", deep("(")), "nested"),
        (format!(".entry k() {{ mov.u32 r, {}1; }}", deep("-~")), "nested"),
        (format!(".entry k() {{ ld.u32 r, {}; }}", deep("[")), "nested"),
        (format!(".global .b8 x[1] = {}", deep("{")), "nested"),
        (".global .b64 x[4000000000][4000000000][4000000000];".into(), "larger than 1 TiB"),
        (" ".repeat(LARGEST_MODULE), "larger than 256 MiB"),
    ] {
        let error = read_all(format!("{HEADER}{text}")).unwrap_err();
        assert!(error.what.contains(words), "{error:?}");
    }
    assert!(texts(&fatbin(&[member(PTX, 70, &[0; 64], (0x8000, 1 << 40))]), 90).is_empty());
}

#[test]
fn ten_times_the_text_takes_about_ten_times_as_long() {
    let time = |count: usize| -> Duration {
        let line = |n| format!("{{ .reg .b32 t; L{n}: add.u32 %r{n}, t, {n}; bra L{n}; }}\n");
        let text = format!(
            "{HEADER} .entry k() {{ .reg .b32 %r<4000000000>; {} }}",
            String::from_iter((0..count).map(line))
        );
        let once = |_| {
            let start = Instant::now();
            assert_eq!(read_all(text.clone()).unwrap(), 1);
            start.elapsed()
        };
        (0..3).map(once).min().unwrap()
    };
    let (short, long) = (time(3000), time(30_000));
    assert!(long < 40 * short, "{short:?}, and {long:?}");
}

#[test]
fn a_source_path_keeps_the_letters_that_nvcc_has_escaped() {
    let module = Module::parse(format!(r#"{HEADER} .file 1 "/home/jos\303\251/a.cu""#)).unwrap();
    assert_eq!(module.files[&1], "/home/josé/a.cu");
}
