//! The library's own kernels write every byte that they should and no other, with any number of threads.

use curail_testing::raw::*;
use curail_testing::{Random, pattern};

const SIZE: usize = 8192;

#[test]
fn the_copy_kernels_are_right_with_any_number_of_threads() {
    let _gpu = Gpu::take();
    let (module, stream, mut random, bytes) =
        (load(BUILTIN_PTX).unwrap(), stream(), Random::new(1), pattern(SIZE, 1));
    let (source, target, table) =
        (upload(&bytes, stream), device_memory(SIZE), device_memory(5 * 24));
    for round in 0..600 {
        let mut below = |limit: u64| random.below(limit as usize) as u64;
        let (step, width, rows, threads) =
            (1 << below(5), below([40, 1200][round % 2]), below(5) + 1, below(300) as u32 + 1);
        let (to, to_pitch) = (below(16), width + below(16));
        let (from, from_pitch) = (to + below(8) * step, to_pitch + below(4) * step);
        let result_of = |kernel, arguments: &[u64]| {
            ok!(cuMemsetD8Async(target, 0, SIZE, stream));
            assert_eq!(
                launch_as(function(module, kernel), (1, threads), stream, arguments),
                CUDA_SUCCESS
            );
            download(target, SIZE, stream)
        };

        let (mut expected, mut items) = (vec![0; SIZE], Vec::new());
        for (to, from) in (0..rows).map(|row| (to + row * to_pitch, from + row * from_pitch)) {
            expected[to as usize..][..width as usize]
                .copy_from_slice(&bytes[from as usize..][..width as usize]);
            items.extend([target + to, source + from, width]);
        }
        ok!(cuMemcpyHtoDAsync_v2(table, items.as_ptr().cast(), 8 * items.len(), stream));
        assert!(result_of(c"curail_copy_items", &[table, rows]) == expected, "round {round}");
        // The same rows make one slice, two slices, or a slice each.
        let slices = if rows == 4 { 2 } else { [rows, 1, 1][round % 3] };
        let each = rows / slices;
        let arguments = [
            target + to,
            to_pitch,
            source + from,
            from_pitch,
            width,
            each,
            slices,
            each * to_pitch,
            each * from_pitch,
        ];
        assert!(result_of(c"curail_copy_rows", &arguments) == expected, "round {round}");

        let filled = (0..SIZE)
            .map(|at| if (to..to + width).contains(&(at as u64)) { bytes[at % 16] } else { 0 });
        let [low, high] =
            [0, 8].map(|at| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()));
        assert!(
            result_of(c"curail_fill", &[target + to, width, low, high]).into_iter().eq(filled),
            "round {round}"
        );
    }
}
