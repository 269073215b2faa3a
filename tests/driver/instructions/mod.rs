//! Runs a kernel for each instruction of PTX, on its corner values, and compares the results with an H200's.
//!
//! After a change to the cases, run this test on a GPU with `CURAIL_TEST_ANSWERS=answers.gz`, which saves its
//! results in that file, and put the file here.

mod corpus;
mod textures;
mod values;

use std::collections::HashMap;
use std::ffi::CString;
use std::io::{BufRead, Read, Write};

use curail_testing::raw::*;

use self::corpus::Case;

const THREADS: usize = 512;
/// The compiler of a real driver takes long for a large module.
const CASES_PER_MODULE: usize = 100;

impl Case {
    fn input(&self, thread: usize, place: usize) -> u64 {
        self.inputs
            .get(place)
            .map_or(0, |kind| kind.input(thread as u64, place as u32, self.inputs.len() as u32))
    }

    fn run(&self, function: CUfunction, stream: CUstream) -> Vec<u64> {
        let row = |thread| {
            [
                0,
                0,
                self.input(thread, 0),
                self.input(thread, 1),
                self.input(thread, 2),
                self.input(thread, 3),
                0,
                0,
            ]
        };
        let mut rows = Vec::from_iter((0..THREADS).map(row));
        let memory = upload(bytemuck::cast_slice(&rows), stream);
        let object = self.texture.as_ref().map_or(0, |words| textures::create(words, stream));
        assert_eq!(
            launch_as(function, (1, THREADS as u32), stream, &[memory, object]),
            CUDA_SUCCESS,
            "{}",
            self.name
        );
        assert_eq!(cu!(cuStreamSynchronize(stream)), CUDA_SUCCESS, "{}", self.name);
        ok!(cuMemcpyDtoH_v2(rows.as_mut_ptr().cast(), memory, size_of_val(&rows[..])));
        ok!(cuMemFree_v2(memory));
        rows.iter().map(|row| row[6]).collect()
    }
}

/// The file has each case's name on a line, and then the first byte of every result, the second, and so on.
fn save(path: &std::ffi::OsStr, answers: &[(&Case, Vec<u64>)]) {
    let mut file = flate2::write::GzEncoder::new(
        std::fs::File::create(path).unwrap(),
        flate2::Compression::best(),
    );
    for (case, results) in answers {
        writeln!(file, "{}", case.name).unwrap();
        file.write_all(&Vec::from_iter(
            (0..8).flat_map(|byte| results.iter().map(move |result| result.to_le_bytes()[byte])),
        ))
        .unwrap();
    }
    file.finish().unwrap();
}

fn saved() -> HashMap<String, Vec<u64>> {
    let mut file =
        std::io::BufReader::new(flate2::read::GzDecoder::new(&include_bytes!("answers.gz")[..]));
    let read_case = || {
        let (mut name, mut bytes) = (String::new(), [0; 8 * THREADS]);
        file.read_line(&mut name).ok().filter(|&length| length > 0)?;
        file.read_exact(&mut bytes).unwrap();
        let result =
            |thread| u64::from_le_bytes(std::array::from_fn(|byte| bytes[byte * THREADS + thread]));
        Some((name.trim_end().into(), (0..THREADS).map(result).collect()))
    };
    std::iter::from_fn(read_case).collect()
}

fn module_of(cases: &[Case]) -> String {
    let kernels =
        String::from_iter(cases.iter().enumerate().map(|(number, case)| case.kernel(number)));
    format!(".version 8.4\n.target sm_90\n.address_size 64\n{kernels}")
}

#[test]
fn every_instruction_gives_what_an_h200_gives() {
    let _gpu = Gpu::take();
    needs!(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9);
    let (cases, stream, mut answers) = (corpus::cases(), stream(), Vec::new());
    for cases in cases.chunks(CASES_PER_MODULE) {
        let module = load(&module_of(cases)).unwrap();
        for (number, case) in cases.iter().enumerate() {
            answers.push((
                case,
                case.run(function(module, &CString::new(format!("case{number}")).unwrap()), stream),
            ));
        }
    }
    if let Some(path) = std::env::var_os("CURAIL_TEST_ANSWERS") {
        return save(&path, &answers);
    }
    let saved = saved();
    let differences = answers.iter().filter_map(|(case, results)| {
        let Some(expected) = saved.get(&case.name) else {
            return Some(format!("{}\n  has no saved answers", case.name));
        };
        let wrong = Vec::from_iter(
            (0..THREADS)
                .filter(|&at| !case.result.agree([results[at], expected[at]], case.tolerance)),
        );
        let show = |&at: &usize| {
            let inputs = Vec::from_iter((0..case.inputs.len()).map(|place| case.input(at, place)));
            format!("\n  thread {at}: {inputs:x?} gives {:x}, not {:x}", results[at], expected[at])
        };
        (!wrong.is_empty()).then(|| {
            format!(
                "{}\n  {} differ{}",
                case.name,
                wrong.len(),
                String::from_iter(wrong.iter().take(3).map(show))
            )
        })
    });
    let differences = Vec::from_iter(differences);
    assert!(
        differences.is_empty(),
        "{} of {} cases differ:\n{}",
        differences.len(),
        cases.len(),
        differences.join("\n")
    );
    println!("measured: {} cases", cases.len());
}
