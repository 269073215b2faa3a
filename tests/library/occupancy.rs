//! Occupancy, cooperative launches and clusters.

use curail::ErrorKind::{InvalidArgument, Unsupported};
use curail::{Capture, LaunchConfig, MemoryKind};
use curail_testing::sim::on_simulator;
use curail_testing::*;

fn blocks(count: u32) -> LaunchConfig {
    LaunchConfig::new([count, 1, 1], [256, 1, 1])
}

fn add(config: LaunchConfig) -> curail::Result<()> {
    add_with(gpu().kernel("add_scalar"), config)
}

fn has_clusters() -> bool {
    let has = gpu().context.device().info().unwrap().capability >= (9, 0);
    if !has {
        skip("the device has no clusters");
    }
    has
}

#[test]
fn occupancy_falls_as_blocks_need_more() {
    let (kernel, info) = (gpu().kernel("add_scalar"), gpu().context.device().info().unwrap());
    let plain = kernel.occupancy(blocks(1)).unwrap();
    assert_eq!(plain.blocks, plain.blocks_per_multiprocessor * info.multiprocessors);
    assert!(plain.best_block_size >= 256 && plain.best_block_size.is_multiple_of(32));
    let wide = kernel.occupancy(LaunchConfig::new([0; 3], [32, 32, 1])).unwrap();
    let hungry = kernel.occupancy(blocks(1).shared_bytes(48 << 10)).unwrap();
    assert!((1..plain.blocks).contains(&wide.blocks) && (1..plain.blocks).contains(&hungry.blocks));
    assert_eq!(kernel.occupancy(LaunchConfig::new([1; 3], [2048, 1, 1])).unwrap().blocks, 0);
    assert_fails(kernel.occupancy(LaunchConfig::new([1; 3], [0; 3])), InvalidArgument, &["empty"]);
    assert_fails(kernel.occupancy(blocks(1).shared_bytes(1 << 30)), InvalidArgument, &["shared"]);
}

#[test]
fn a_cooperative_grid_may_be_as_large_as_the_occupancy_and_no_larger() {
    // Such a launch needs the whole device, and so would wait for the other tests' gates.
    in_own_process(|| {
        let most = gpu().kernel("add_scalar").occupancy(blocks(1)).unwrap().blocks;
        add(blocks(most).cooperative(true)).unwrap();
        let words = [&format!("{} blocks", most + 1), &format!("{most} fit"), "cooperative"];
        assert_fails(add(blocks(most + 1).cooperative(true)), InvalidArgument, &words);
        add(blocks(most + 1)).unwrap();
    });
}

#[test]
fn clusters_must_divide_the_grid_and_fit_the_device() {
    if has_clusters() {
        add(blocks(8).cluster([4, 0, 0])).unwrap();
        add(blocks(32).cluster([16, 1, 1])).unwrap();
        assert_fails(add(blocks(9).cluster([4, 1, 1])), InvalidArgument, &["[4, 1, 1]", "divide"]);
        assert_fails(add(blocks(64).cluster([32, 1, 1])), InvalidArgument, &["holds no cluster"]);
        let in_threes = gpu().kernel("add_scalar").occupancy(blocks(1).cluster([3, 1, 1])).unwrap();
        assert!(in_threes.blocks > 0 && in_threes.blocks.is_multiple_of(3));
    }
}

#[test]
fn a_capture_takes_such_launches_and_survives_those_that_are_refused() {
    in_own_process(|| {
        let (stream, numbers) = (gpu().stream(), gpu().buffer::<u32>(MemoryKind::Device, 4));
        let launch = |config| gpu().add_in(config, &stream, &numbers, &numbers, 1);
        let (capture, clusters) = (Capture::begin(&[&stream]).unwrap(), has_clusters());
        assert_fails(launch(blocks(1 << 20).cooperative(true)), InvalidArgument, &["cooperative"]);
        launch(blocks(4).cooperative(true)).unwrap();
        if clusters {
            assert_fails(launch(blocks(5).cluster([2, 1, 1])), InvalidArgument, &["divide"]);
            launch(blocks(4).cluster([2, 1, 1])).unwrap();
        }
        stream.replay(&capture.end().unwrap()).unwrap();
        assert_eq!(download(&stream, &numbers), [1 + u32::from(clusters); 4]);
    });
}

#[test]
fn a_device_without_them_says_so() {
    on_simulator("jetson-nano", || {
        assert_fails(add(blocks(1).cooperative(true)), Unsupported, &["no cooperative"]);
        assert_fails(add(blocks(2).cluster([2, 1, 1])), Unsupported, &["no clusters"]);
    });
    on_simulator("jetson-orin", || {
        add(blocks(2).cooperative(true)).unwrap();
        assert_fails(add(blocks(2).cluster([2, 1, 1])), Unsupported, &["9.0"]);
    });
}
