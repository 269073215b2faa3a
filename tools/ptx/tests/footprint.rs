//! The bytes that launches touch, for compiled kernels and for small ones that are written here.

use curail_ptx::Shape;
use curail_ptx::footprint::Access::{self, AtomicWrite, Read, Write};
use curail_ptx::footprint::PointerUse::{Known, MaybeWritten, Unknown};
use curail_ptx::footprint::{Arguments, Footprint, Program, Root, TextureUse, Touch};
use curail_ptx::link::Code;
use curail_ptx::tree::Module;

const TESTING: &str = include_str!("../../../kernels/testing.ptx");
const IN: u64 = 0x1000_0000;
const OUT: u64 = 0x2000_0000;
const VARIABLE: u64 = 0x3000_0000;

/// The module's files are separated by form feeds.
fn entry(text: &str, name: &str) -> Option<Program> {
    let files = text.split('\x0c').map(|file| Module::parse(file.into()).ok());
    let code = Code { files: files.collect::<Option<_>>()? };
    Program::of(&code, code.kernel(name)?)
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
    let parameters = &block_of(&program, arguments);
    program.footprint(shape, Arguments { parameters, variables: &[Some(VARIABLE)] }, true)
}

fn linear(blocks: u32, threads: u32) -> Shape {
    Shape { grid: [blocks, 1, 1], block: [threads, 1, 1] }
}

fn line(access: Access, start: u64, width: u64) -> Touch {
    Touch { access, start, width, pitch: width, rows: 1 }
}

/// A kernel with a pointer in `%p` and a number in `%n`, whose thread is at `%x` and `%y` in its block.
fn kernel(body: &str) -> String {
    format!(
        ".version 7.0 .target sm_70 .const .b8 table[256];
        .extern .func (.param .b32 got) helper(.param .b64 to, .param .b32 index);
        .visible .entry k(.param .u64 k_0, .param .u32 k_1) {{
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
        assert_eq!(touches, [line(Write, OUT, 4 * count), line(Read, IN, 4 * count)]);
    }
    assert_eq!(launch(TESTING, "add_scalar", linear(4, 256), &[IN, OUT, 5, 0]).touches, []);
}

#[test]
fn a_long_loop_is_followed_in_part_and_never_past_its_end() {
    let footprint = launch(TESTING, "add_scalar", linear(2, 64), &[IN, OUT, 5, 1 << 20]);
    assert!(footprint.is_partial && footprint.touches[0].start == OUT);
    for touch in footprint.touches {
        let start = if touch.access == Write { OUT } else { IN };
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
    assert_eq!(touches, [Touch { access: Write, start: OUT + 8, width: 64, pitch: 400, rows: 8 }]);

    let stride = kernel("mad.wide.u32 %at, %x, %n, %p; ld.global.u32 %v, [%at];");
    let touches = launch(&stride, "k", linear(1, 32), &[IN, 12]).touches;
    assert_eq!(touches, [Touch { access: Read, start: IN, width: 4, pitch: 12, rows: 32 }]);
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
    for (body, used) in [(by_index, Known(Write)), (by_branch, MaybeWritten)] {
        let footprint = launch(&kernel(body), "k", linear(1, 32), &[IN, 0]);
        assert_eq!((footprint.touches, footprint.is_partial), (vec![line(Read, IN, 4)], true));
        assert_eq!(footprint.unlocated, [(Root::Word(0), used)]);
    }
}

#[test]
fn a_pointer_is_named_with_what_the_code_may_do_behind_it() {
    let index = "ld.shared.u32 %v, [%x]; mad.wide.u32 %at, %v, 4, %p;";
    for (body, expected) in [
        ("ld.global.u32 %v, [%at];", &[Known(Read)][..]),
        ("red.global.add.u32 [%at], 1;", &[Known(AtomicWrite)]),
        (
            "st.shared.u64 [%x], %at; .reg .b64 %q; ld.shared.u64 %q, [%y]; st.u32 [%q], 0;",
            &[Unknown],
        ),
        ("setp.eq.u32 %skip, %n, 0; @%skip bra END; st.global.u32 [%at], 0;", &[]),
        ("ld.shared.u64 %p, [%x]; mul.lo.u64 %p, %p, 2; ld.global.u32 %v, [table+8];", &[]),
    ] {
        let footprint = launch(&kernel(&format!("{index} {body}")), "k", linear(1, 32), &[IN, 0]);
        let expected = Vec::from_iter(expected.iter().map(|&access| (Root::Word(0), access)));
        assert_eq!(footprint.unlocated, expected, "{body}");
    }
}

#[test]
fn an_asynchronous_copy_touches_the_bytes_that_it_copies() {
    for (copy, expected) in [
        ("cp.async.ca.shared.global [%v], [%at], 16;", &[line(Read, IN, 512)][..]),
        ("cp.async.cg.shared.global [%v], [%at], 16, %n;", &[]),
        ("cp.async.bulk.global.shared::cta.bulk_group [%p], [%v], 64;", &[line(Write, IN, 64)]),
        (
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%v], [%p], 64, [%v];",
            &[line(Read, IN, 64)],
        ),
    ] {
        let body = format!("mad.wide.u32 %at, %x, 16, %p; {copy} cp.async.wait_all;");
        let footprint = launch(&kernel(&body), "k", linear(1, 32), &[IN, 0]);
        assert_eq!((&footprint.touches[..], footprint.is_partial), (expected, false), "{copy}");
    }
}

#[test]
fn a_variable_is_touched_at_the_address_that_the_launch_gives() {
    let text = kernel("mov.u64 %at, table; mad.wide.u32 %at, %x, 4, %at; ld.const.u32 %v, [%at];");
    assert_eq!(entry(&text, "k").unwrap().variables, ["table"]);
    assert_eq!(launch(&text, "k", linear(1, 32), &[0, 0]).touches, [line(Read, VARIABLE, 128)]);
}

#[test]
fn a_call_is_followed_into_another_file() {
    let caller = kernel(
        "{ .param .b64 a; .param .b32 b; .param .b32 c; st.param.b64 [a], %p; st.param.b32 [b], %x;
           call.uni (c), helper, (a, b); ld.param.b32 %v, [c]; }
         mad.wide.u32 %at, %v, 4, %p; ld.global.u32 %v, [%at];",
    );
    let callee = ".version 7.0 .target sm_70
        .visible .func (.param .b32 got) helper(.param .b64 to, .param .b32 index) {
            .reg .b64 %to; .reg .b32 %i; ld.param.u64 %to, [to]; ld.param.u32 %i, [index];
            mad.wide.u32 %to, %i, 4, %to; st.u32 [%to], 0;
            add.u32 %i, %i, 100; st.param.b32 [got], %i; ret;
        }";
    let linked = launch(&format!("{caller}\x0c{callee}"), "k", linear(1, 32), &[OUT, 0]);
    assert_eq!(linked.touches, [line(Write, OUT, 128), line(Read, OUT + 400, 128)]);
    assert!(!linked.is_partial);
    let alone = launch(&caller, "k", linear(1, 32), &[OUT, 0]);
    assert!(alone.touches.is_empty() && alone.unlocated.contains(&(Root::Word(0), Unknown)));
}

#[test]
fn a_texture_and_a_surface_are_traced_to_their_parameter() {
    let textures = |body| entry(&kernel(body), "k").unwrap().textures;
    let sampled = textures("tex.1d.v4.s32.s32 {%v, %v, %v, %v}, [%p, {%x}];");
    assert_eq!(sampled, [TextureUse { word: 0, is_surface: false, writes: false }]);
    let stored = textures("sust.b.1d.b32.trap [%p, {%x}], {%v};");
    assert_eq!(stored, [TextureUse { word: 0, is_surface: true, writes: true }]);
}

#[test]
fn atomic_operations_flags_and_fences_are_told_from_plain_accesses() {
    let counted = launch(TESTING, "count_atomically", linear(1, 32), &[OUT, 32]).touches;
    assert_eq!(counted, [line(AtomicWrite, OUT, 4)]);
    let looks_first = kernel("ld.global.u32 %v, [%p]; red.global.max.u32 [%p], %x;");
    assert_eq!(launch(&looks_first, "k", linear(1, 32), &[OUT, 0]).touches, counted);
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
