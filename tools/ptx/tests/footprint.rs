//! The bytes that launches touch, for compiled kernels and for small ones that are written here.

use curail_ptx::Shape;
use curail_ptx::footprint::{Footprint, Program, Touch};
use curail_ptx::tree::Module;

const TESTING: &str = include_str!("../../../kernels/testing.ptx");
const IN: u64 = 0x1000_0000;
const OUT: u64 = 0x2000_0000;

fn entry(text: &str, name: &str) -> Option<Program> {
    let module = Module::parse(text.into()).ok()?;
    Program::of(&module, module.kernel(name)?)
}

/// Each argument takes the low bytes of its number.
fn block_of(program: &Program, arguments: &[u64]) -> Vec<u8> {
    let mut block = vec![0; program.parameters.last().map_or(0, |last| last.end)];
    for (place, argument) in program.parameters.iter().zip(arguments) {
        block[place.clone()].copy_from_slice(&argument.to_le_bytes()[..place.len()]);
    }
    block
}

fn launch(module: &str, name: &str, shape: Shape, arguments: &[u64]) -> Footprint {
    let program = entry(module, name).unwrap();
    program.footprint(shape, &block_of(&program, arguments), true)
}

fn linear(blocks: u32, threads: u32) -> Shape {
    Shape { grid: [blocks, 1, 1], block: [threads, 1, 1] }
}

fn line(writes: bool, start: u64, width: u64) -> Touch {
    Touch { writes, start, width, pitch: width, rows: 1 }
}

/// A kernel with a pointer in `%p` and a number in `%n`, whose thread is at `%x` and `%y` in its block.
fn kernel(body: &str) -> String {
    format!(
        ".version 7.0 .target sm_70 .visible .entry k(.param .u64 k_0, .param .u32 k_1) {{
            .reg .b64 %p, %at; .reg .b32 %n, %x, %y, %v; .reg .pred %skip;
            ld.param.u64 %p, [k_0]; ld.param.u32 %n, [k_1]; mov.u32 %x, %tid.x; mov.u32 %y, %tid.y;
            {body}
            END: ret;
        }}"
    )
}

#[test]
fn an_elementwise_kernel_touches_its_elements_and_no_more() {
    for count in [1, 31, 1000, 1024] {
        let touches = launch(TESTING, "add_scalar", linear(4, 256), &[IN, OUT, 5, count]).touches;
        assert_eq!(touches, [line(true, OUT, 4 * count), line(false, IN, 4 * count)]);
    }
    assert_eq!(launch(TESTING, "add_scalar", linear(4, 256), &[IN, OUT, 5, 0]).touches, []);
}

#[test]
fn a_long_loop_is_followed_in_part_and_never_past_its_end() {
    let footprint = launch(TESTING, "add_scalar", linear(2, 64), &[IN, OUT, 5, 1 << 20]);
    assert!(footprint.is_partial && footprint.touches[0].start == OUT);
    for touch in footprint.touches {
        let start = if touch.writes { OUT } else { IN };
        assert!(touch.start >= start && touch.end() <= start + (4 << 20), "{touch:?}");
    }
}

#[test]
fn a_tile_and_a_stride_keep_their_gaps() {
    let tile = kernel(
        "mad.lo.u32 %v, %y, %n, %x; mad.wide.u32 %at, %v, 4, %p; st.global.u32 [%at+8], %v;",
    );
    let touches =
        launch(&tile, "k", Shape { grid: [1; 3], block: [16, 8, 1] }, &[OUT, 100]).touches;
    assert_eq!(touches, [Touch { writes: true, start: OUT + 8, width: 64, pitch: 400, rows: 8 }]);

    let stride = kernel("mad.wide.u32 %at, %x, %n, %p; ld.global.u32 %v, [%at];");
    let touches = launch(&stride, "k", linear(1, 32), &[IN, 12]).touches;
    assert_eq!(touches, [Touch { writes: false, start: IN, width: 4, pitch: 12, rows: 32 }]);
}

#[test]
fn threads_that_skip_their_store_are_not_claimed() {
    let every_eighth_skips = "and.b32 %v, %x, 7; setp.eq.u32 %skip, %v, %n; @%skip bra END;
        mad.wide.u32 %at, %x, 4, %p; st.global.u32 [%at], %v;";
    for skipped in 0..8 {
        for touch in
            launch(&kernel(every_eighth_skips), "k", linear(1, 256), &[OUT, skipped]).touches
        {
            let mut threads = (touch.start - OUT) / 4..(touch.end() - OUT) / 4;
            assert!(threads.all(|thread| thread % 8 != skipped), "{skipped}: {touch:?}");
        }
    }
}

#[test]
fn the_edges_of_rows_are_not_claimed_however_long_the_rows() {
    let edges_skip = "mov.u32 %y, %ctaid.x; mad.lo.u32 %x, %y, 256, %x; rem.u32 %v, %x, %n;
        setp.eq.u32 %skip, %v, 0; @%skip bra END; mad.wide.u32 %at, %x, 4, %p; st.global.u32 [%at], %v;";
    for width in [7, 100, 256, 300, 500, 1000, 4099] {
        let touches = launch(&kernel(edges_skip), "k", linear(1000, 256), &[OUT, width]).touches;
        assert!(!touches.is_empty());
        for touch in touches {
            let mut threads = (touch.start - OUT) / 4..(touch.end() - OUT) / 4;
            assert!(threads.all(|thread| thread % width != 0), "{width}: {touch:?}");
        }
    }
}

#[test]
fn what_depends_on_memory_is_left_out() {
    let by_index = "ld.global.u32 %v, [%p]; mad.wide.u32 %at, %v, 4, %p; st.global.u32 [%at], %n;";
    let by_branch = "ld.global.u32 %v, [%p]; setp.eq.u32 %skip, %v, 0; @%skip bra END; st.global.u32 [%p+64], %n;";
    for body in [by_index, by_branch] {
        let footprint = launch(&kernel(body), "k", linear(1, 32), &[IN, 0]);
        assert_eq!((footprint.touches, footprint.is_partial), (vec![line(false, IN, 4)], true));
    }
}

#[test]
fn atomic_operations_flags_and_fences_are_told_from_plain_accesses() {
    assert_eq!(launch(TESTING, "count_atomically", linear(1, 32), &[OUT, 32]).touches, []);
    assert!(entry(TESTING, "count_atomically").unwrap().has_atomics);
    assert!(launch(TESTING, "wait_for_flag", linear(1, 1), &[IN, 1000]).polls);
    assert!(entry(TESTING, "progress").unwrap().signals && !entry(TESTING, "add").unwrap().signals);
}

#[test]
fn a_cut_module_gives_no_kernel_or_the_whole_one() {
    let whole = launch(TESTING, "add", linear(1, 32), &[IN, IN, OUT, 32]).touches;
    let cuts = (0..TESTING.len())
        .filter(|&at| at % 37 == 0 || TESTING[..at].ends_with("}\n"))
        .map(|length| &TESTING[..length]);
    let (found, lost): (Vec<_>, Vec<_>) = cuts.partition(|cut| entry(cut, "add").is_some());
    assert!(!found.is_empty() && !lost.is_empty());
    found.iter().for_each(|cut| {
        assert_eq!(launch(cut, "add", linear(1, 32), &[IN, IN, OUT, 32]).touches, whole)
    });
}

#[test]
fn the_time_that_a_kernel_waits_is_known_from_its_parameters() {
    let idle = |module: &str, name, arguments: &[u64]| {
        let program = entry(module, name).unwrap();
        program.idle_time(linear(2, 64), &block_of(&program, arguments))
    };
    assert_eq!(idle(TESTING, "spin", &[1_234_567]), 1_234_567);
    assert_eq!(idle(TESTING, "progress", &[OUT, 7, 1000]), 7000);
    assert_eq!(idle(TESTING, "wait_for_flag", &[IN, 1000]), 0);
    assert_eq!(idle(&kernel("nanosleep.u32 %n; nanosleep.u32 5;"), "k", &[0, 30]), 35);
}
