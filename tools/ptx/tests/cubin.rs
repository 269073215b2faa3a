//! Machine code is read rightly for every architecture that the exact check supports.

use std::process::Command;

use curail_ptx::cubin::{Cubin, MachineCode};

const ARCHITECTURES: [u32; 10] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120];

fn compile(architecture: u32) -> Option<Vec<u8>> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cubin.cu");
    let target = format!("{}/sm_{architecture}.cubin", env!("CARGO_TARGET_TMPDIR"));
    let options = ["--cubin", &format!("-arch=sm_{architecture}"), source, "-o", &target];
    assert!(Command::new("nvcc").args(options).status().ok()?.success());
    Some(std::fs::read(target).unwrap())
}

#[test]
fn kernels_show_their_constants_atomic_operations_and_tensor_maps() {
    for architecture in ARCHITECTURES {
        let Some(image) = compile(architecture) else {
            return println!("SKIPPED: nvcc is not installed");
        };
        let cubin = Cubin::read(&image).unwrap();
        let mut names =
            Vec::from_iter(cubin.variables.iter().map(|it| (&*it.name, it.in_bank.is_some())));
        names.sort_unstable();
        assert_eq!(
            names,
            [("counter", false), ("gain", true), ("offset", true), ("weights", true)]
        );

        let start =
            |name| cubin.variables.iter().find(|it| it.name == name)?.in_bank.clone()?.next();
        let reads = [("gain", 0), ("weights", 28_000), ("offset", 0)]
            .map(|(name, at)| start(name).unwrap() + at);
        for (name, code) in &cubin.kernels {
            let is = |names: &[&str]| names.contains(&name.as_str());
            let mut expected = MachineCode {
                constant_reads: if is(&["constants"]) { reads.into() } else { Vec::new() },
                indexes_constants: is(&["indexed"]),
                uses_atomic_results: is(&["takes_a_ticket", "takes_a_sum", "swaps"]),
                has_strong_accesses: is(&["loads_a_flag", "releases"]),
                copies_in_bulk: is(&["loads_in_bulk", "stores_in_bulk", "adds_in_bulk"]),
                loads_tensors: is(&["loads_a_tile"]),
                stores_tensors: is(&["stores_a_tile", "adds_a_tile"]),
            };
            expected.constant_reads.sort_unstable();
            assert_eq!(code, &expected, "{name} for sm_{architecture}");
        }
        assert_eq!(cubin.kernels.len(), if architecture < 90 { 9 } else { 15 });
        // An image that is cut short is refused or read in part, and never causes a panic.
        (0..image.len()).step_by(97).for_each(|length| drop(Cubin::read(&image[..length])));
    }
}
