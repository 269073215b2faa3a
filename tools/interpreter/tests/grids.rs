//! The interpreter by itself: what it records, what it exposes, and that no PTX makes it panic.

mod common;

use common::{Memory, START, launch};
use curail_interpreter::{Access, Fault, FaultKind, Status};

const KERNELS: [(&str, &str); 3] = [
    (include_str!("../../../kernels/builtin.ptx"), "curail_copy_rows"),
    (include_str!("../../../kernels/testing.ptx"), "add_to_surface"),
    (include_str!("../../../tests/simulated/histogram_rust.ptx"), "histogram"),
];
const CORPUS: &str = include_str!("../../../tests/driver/instructions/corpus.txt");

/// A kernel in which `at` is the address of the word of the thread `i`.
fn kernel(body: &str) -> String {
    format!(
        ".version 8.0 .target sm_90 .func again() {{ call again, (); }}
        .visible .entry k(.param .u64 memory) {{
        .reg .b32 i, r, s, t, u, a, b, c, d, e; .reg .b64 at, v, w, cell, slot, object; .reg .pred p, q; .reg .b16 h, k;
        .shared .align 16 .b32 words[64];
        ld.param.u64 cell, [memory]; mov.u32 i, %tid.x; mad.wide.u32 at, i, 4, cell; mov.u64 slot, words;
        {body} }}"
    )
}

/// The words of the memory after 64 threads have run `body`.
fn run(body: &str) -> Result<Vec<u32>, Box<Fault>> {
    let (mut grid, mut memory) =
        (launch(&kernel(body), "k", [1, 64], &[START], false).unwrap(), Memory(vec![0; 16]));
    while grid.run(&mut memory)? != Status::Done {}
    Ok(bytemuck::cast_slice(&memory.0).into())
}

#[test]
fn a_missing_barrier_gives_poison() {
    let swap = |barrier| {
        let write = "mad.wide.u32 v, i, 4, slot; st.shared.u32 [v], i;";
        run(&format!(
            "{write} {barrier} xor.b64 v, v, 128; ld.shared.u32 r, [v]; st.global.u32 [at], r;"
        ))
        .unwrap()
    };
    assert_eq!(swap("bar.sync 0;"), Vec::from_iter((0..64).map(|thread| thread ^ 32)));
    assert_eq!(swap("").iter().filter(|&&word| word == 0xcdcd_cdcd).count(), 32);
}

#[test]
fn a_shuffle_from_a_lane_that_takes_no_part_gives_poison() {
    let whole = "shfl.sync.down.b32 r, i, 1, 31, -1;";
    let half = "setp.lt.u32 p, i, 16; @p shfl.sync.down.b32 r, i, 1, 31, 0xffff;";
    let words = run(&format!("{whole} {half} st.global.u32 [at], r;")).unwrap();
    assert_eq!(words[14..17], [15, 0xcdcd_cdcd, 17]);
}

#[test]
fn an_asynchronous_copy_arrives_with_the_wait_for_its_own_group() {
    let copy = |wait| {
        let start = "st.global.u32 [at], 7; mad.wide.u32 v, i, 4, slot; cp.async.ca.shared.global [v], [at], 4; cp.async.commit_group;";
        run(&format!("{start} {wait} ld.shared.u32 r, [v]; st.global.u32 [at], r;")).unwrap()[5]
    };
    let waits = [
        "",
        "cp.async.wait_group 1;",
        "cp.async.wait_group 0;",
        "cp.async.commit_group; cp.async.wait_group 1;",
    ];
    assert_eq!(waits.map(copy), [0xcdcd_cdcd, 0xcdcd_cdcd, 7, 7]);
}

#[test]
fn what_would_hang_or_crash_is_a_fault() {
    for (body, kind, words) in [
        (
            "setp.lt.u32 p, i, 5; @p bar.warp.sync -1; @!p bar.sync 0;",
            FaultKind::LaunchFailed,
            "waits for ever",
        ),
        ("shr.u32 r, i, 5; bar.sync r;", FaultKind::LaunchFailed, "too few threads"),
        ("call again, ();", FaultKind::IllegalAddress, "overflows its stack"),
        (
            "ld.shared.u32 r, [words+-4];",
            FaultKind::IllegalAddress,
            "offset -4 of the shared array words",
        ),
        (
            "{ .local .b32 own[2]; st.local.u32 [own+8], r; }",
            FaultKind::IllegalAddress,
            "offset 8 of the thread's local memory",
        ),
        ("ld.global.v2.u32 {r, s}, [at];", FaultKind::MisalignedAddress, "reads 8 bytes"),
        ("add.shiny.u32 r, r, r;", FaultKind::IllegalInstruction, "`add.shiny.u32`"),
        ("add.u32 r, r, r, r;", FaultKind::IllegalInstruction, "`add.u32`"),
        ("call elsewhere, ();", FaultKind::IllegalInstruction, "uses elsewhere"),
    ] {
        let fault = run(body).unwrap_err();
        assert!(fault.kind == kind && fault.what.contains(words), "{body}: {fault:?}");
    }
}

#[test]
fn an_instruction_that_is_lacking_does_no_harm_until_it_is_reached() {
    assert_eq!(run("st.global.u32 [at], 3; ret; wgmma.fence.sync.aligned;").unwrap(), [3; 64]);
}

#[test]
fn exactly_the_bytes_that_were_touched_are_recorded() {
    let body = "and.b32 r, i, 31; setp.lt.u32 p, r, 20; @p ld.global.u32 r, [at]; red.global.add.u32 [cell+8], 1; st.shared.u32 [slot], r;";
    let (mut grid, mut touches) =
        (launch(&kernel(body), "k", [1, 64], &[START], true).unwrap(), Vec::new());
    assert_eq!(grid.run(&mut Memory(vec![0; 16])).unwrap(), Status::Done);
    grid.for_each_touch(|touch| {
        touches.push((touch.access, touch.bytes.start - START..touch.bytes.end - START))
    });
    assert_eq!(
        touches,
        [(Access::Read, 0..80), (Access::Read, 128..208), (Access::AtomicWrite, 8..12)]
    );
}

#[test]
fn the_record_says_which_atomic_accesses_could_order_a_kernel() {
    for (body, access) in [
        ("ld.volatile.global.u32 r, [cell];", Access::AtomicRead),
        ("st.release.gpu.global.u32 [cell], i;", Access::AtomicWrite),
        ("atom.global.add.u32 r, [cell], 1;", Access::AtomicWrite),
        ("atom.global.add.u32 r, [cell], 1; st.shared.u32 [slot], r;", Access::AtomicUpdate),
    ] {
        let (mut grid, mut found) =
            (launch(&kernel(body), "k", [1, 64], &[START], true).unwrap(), Vec::new());
        assert_eq!(grid.run(&mut Memory(vec![0; 16])).unwrap(), Status::Done);
        grid.for_each_touch(|touch| found.push(touch.access));
        assert_eq!(found, [access], "{body}");
    }
}

/// Splits PTX after each character that can end a word.
fn words(text: &str) -> Vec<&str> {
    text.split_inclusive([' ', '.', ',', ';', '[', ']', '{', '}', '\n']).collect()
}

#[test]
fn damaged_kernels_fault_or_run_but_never_panic() {
    let (mut random, mut ran) = (fastrand::Rng::with_seed(1), 0);
    let choose = |random: &mut fastrand::Rng, line: &str| {
        String::from_iter(line.split(['<', '>']).enumerate().map(|(index, part)| match index % 2 {
            0 => part.replace("$1", "u32"),
            _ => random.choice(Vec::from_iter(part.split(','))).unwrap().into(),
        }))
    };
    let bodies = Vec::from_iter(CORPUS.lines().filter_map(|line| {
        line.split_once(": ").filter(|_| !line.starts_with('#'))?.1.split('~').next()
    }));
    let all_words = [
        words(CORPUS),
        words(KERNELS[0].0),
        vec!["-1,", "0,", "255;", "0x7fffffffffffffff;", "{},", "b8 ", "pred ", "f16x2 "],
    ]
    .concat();
    for round in 0..20_000 {
        let body = *random.choice(&bodies).unwrap();
        let own = kernel(&choose(&mut random, body));
        let (text, name) = if round % 50 == 0 { KERNELS[round / 50 % 3] } else { (&*own, "k") };
        let mut text = words(text);
        for _ in 0..random.usize(..3) {
            let at = random.usize(
                if name == "k" { text.len() - words(body).len().min(text.len() - 1) } else { 0 }
                    ..text.len(),
            );
            text[at] = random.choice(&all_words).unwrap();
        }
        let Some(mut grid) =
            launch(&text.concat(), name, [2, 40], &[START, 64, START, 64, 9, 2], true)
        else {
            continue;
        };
        let memory = &mut Memory(vec![random.u128(..); 64]);
        ran += usize::from(matches!(grid.run(memory), Ok(Status::Done)));
    }
    assert!(ran > 5000, "only {ran} kernels have run to their ends");
}
