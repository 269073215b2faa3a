//! A capture on it gives the graph of the true dependencies.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use curail::{Arg, Buffer, Capture, Graph, Stream, Use, sys};
use curail_testing::*;

use super::{buffers, out_of_order};

/// Queues a kernel whose grid has `number + 1` blocks, by which its node is known.
fn node(stream: &Stream, number: usize, uses: &[Use]) {
    let mut args = vec![Arg::value(&0u64)];
    args.extend(uses.iter().copied().map(Arg::indirect));
    let shape = curail::LaunchConfig::new([number as u32 + 1, 1, 1], [1; 3]);
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(gpu().kernel("spin"), shape, &args) }.unwrap();
}

/// The pairs of nodes that have an edge, by their numbers.
fn edges(graph: &Graph) -> BTreeSet<(usize, usize)> {
    let (driver, graph) = (sys::driver().unwrap(), graph.as_raw_template().unwrap());
    let number = |node| {
        let mut parameters = sys::CUDA_KERNEL_NODE_PARAMS::default();
        // SAFETY: the node is of a live graph, and the pointer is to a live local.
        assert_eq!(unsafe { driver.cuGraphKernelNodeGetParams_v2(node, &mut parameters) }, 0);
        parameters.gridDimX as usize - 1
    };
    let (mut from, mut to, mut count) = ([null_mut(); 4096], [null_mut(); 4096], 4096);
    let (sources, targets) = (from.as_mut_ptr(), to.as_mut_ptr());
    // SAFETY: the graph is live, and both arrays have that much room.
    assert_eq!(unsafe { driver.cuGraphGetEdges(graph, sources, targets, &mut count) }, 0);
    (0..count).map(|index| (number(from[index]), number(to[index]))).collect()
}

/// All pairs of which the first comes before the second. An edge always leads to a higher number.
fn closure(edges: &BTreeSet<(usize, usize)>) -> BTreeSet<(usize, usize)> {
    let mut all = BTreeSet::new();
    for &(from, to) in edges.iter().rev() {
        let further =
            Vec::from_iter(all.range((to, 0)..(to + 1, 0)).map(|&(_, last)| (from, last)));
        all.extend(further.into_iter().chain([(from, to)]));
    }
    all
}

fn captured(stream: &Stream, work: impl FnOnce()) -> Graph {
    let capture = Capture::begin(&[stream]).unwrap();
    work();
    capture.end().unwrap()
}

fn has_true_graphs() -> bool {
    sys::driver().unwrap().version() >= 12000
}

#[test]
fn a_graph_far_wider_than_the_streams_has_only_its_true_edges() {
    if !has_true_graphs() {
        return skip("needs CUDA 12 to read the graph");
    }
    let (stream, [input, sum], tiles) = (out_of_order(), buffers(1), buffers::<100>(1));
    let graph = captured(&stream, || {
        node(&stream, 0, &[Use::write(&input)]);
        (1..)
            .zip(&tiles)
            .for_each(|(at, tile)| node(&stream, at, &[Use::read(&input), Use::write(tile)]));
        node(&stream, 101, &Vec::from_iter(tiles.iter().map(Use::read).chain([Use::write(&sum)])));
    });
    assert_eq!(edges(&graph), (1..=100).flat_map(|tile| [(0, tile), (tile, 101)]).collect());
}

#[test]
fn random_graphs_order_just_what_conflicts_and_are_updated_in_place() {
    if !has_true_graphs() {
        return skip("needs CUDA 12 to read the graph");
    }
    let (stream, first, second) = (out_of_order(), buffers::<40>(1), buffers::<40>(1));
    for seed in 0..20 {
        let random = &mut Random::new(seed);
        // Each operation reads one buffer and writes another, or else is a barrier.
        let mut operation = || (random.below(30) > 0).then(|| [random.below(40), random.below(40)]);
        let operations = [(); 60].map(|()| operation());
        let queue = |all: &[Buffer<u32>]| {
            for (number, operation) in operations.iter().enumerate() {
                let uses =
                    operation.map(|[from, to]| [Use::read(&all[from]), Use::write(&all[to])]);
                node(&stream, number, uses.as_ref().map_or(&[], |uses| uses));
            }
        };
        let conflict = |&(a, b): &(usize, usize)| match (operations[a], operations[b]) {
            (Some(a), Some(b)) => a.contains(&b[1]) || b.contains(&a[1]),
            _ => true,
        };
        let pairs = (0..60).flat_map(|b| (0..b).map(move |a| (a, b)));
        let expected = closure(&pairs.filter(conflict).collect());

        let graph = captured(&stream, || queue(&first));
        assert_eq!(closure(&edges(&graph)), expected, "seed {seed}");
        stream.replay(&graph).unwrap();
        queue(&first[..]);
        let capture = Capture::begin(&[&stream]).unwrap();
        queue(&second);
        assert!(capture.update(&graph).unwrap(), "seed {seed} was rebuilt");
        assert_eq!(closure(&edges(&graph)), expected, "seed {seed}");
    }
    stream.synchronize(PATIENCE).unwrap();
}

#[test]
fn a_barrier_from_before_a_capture_still_holds_after_it() {
    let (stream, [x, after]) = (out_of_order(), buffers(1));
    let gate = gpu().gate(&stream);
    let graph = captured(&stream, || stream.fill(&x, 1).unwrap());
    stream.replay(&graph).unwrap();
    stream.fill(&after, 1).unwrap();
    [&x, &after].into_iter().for_each(super::assert_unfinished);
    drop(gate);
    assert_eq!(download(&stream, &x), [1]);
}

#[test]
fn a_handle_that_is_taken_during_a_capture_follows_the_work_from_before_it() {
    let (stream, [held]) = (out_of_order(), buffers(1));
    let (_gate, mut raw) = (gpu().gate_using(&stream, &[Use::write(&held)]), null_mut());
    captured(&stream, || raw = stream.as_raw());
    assert!(gpu().context.with_current(|| raw::is_held(raw)).unwrap());
}
