//! The special registers, such as `%tid.x`.

use crate::compile::decoder::Decoder;
use crate::run::spin;
use crate::run::threads::{SharedArray, Threads, WARP};

/// The most warps that a multiprocessor holds.
const WARP_SLOTS: u64 = 64;

fn linear(index: [u32; 3], size: [u32; 3]) -> u64 {
    (0..3).rev().fold(0, |linear, axis| linear * u64::from(size[axis]) + u64::from(index[axis]))
}

fn in_cluster(threads: &Threads) -> [u32; 3] {
    std::array::from_fn(|axis| threads.block_index()[axis] % threads.slice.launch.cluster[axis])
}

impl Decoder<'_, '_> {
    pub fn read_special(&mut self, target: usize, name: &str) -> Option<()> {
        let (name, axis) = name
            .split_once('.')
            .map_or(Some((name, 0)), |(name, axis)| Some((name, "xyz".find(axis)?)))?;
        if name == "%tid" {
            self.fill(target, move |threads| threads.warp.thread_indices[axis]);
        } else if name.starts_with("%reserved_smem_offset_") {
            let address = self.builder.reserved_shared()?;
            self.fill(target, move |_| [address; WARP]);
        } else if let Some(value) = of_lane(name) {
            let values = std::array::from_fn(|lane| value(lane as u32).into());
            self.fill(target, move |_| values);
        } else {
            let Some(value) = of_warp(name) else {
                self.problem =
                    Some(format!("reads {name}, and the simulator does not have that register"));
                return None;
            };
            self.builder.program.may_idle |=
                name.starts_with("%clock") || name.starts_with("%globaltimer");
            self.fill(target, move |threads| [value(threads, axis); WARP]);
        }
        Some(())
    }
}

fn of_lane(name: &str) -> Option<fn(u32) -> u32> {
    Some(match name {
        "%laneid" => |lane| lane,
        "%lanemask_eq" => |lane| 1 << lane,
        "%lanemask_lt" => |lane| !(u32::MAX << lane),
        "%lanemask_ge" => |lane| u32::MAX << lane,
        "%lanemask_le" => |lane| u32::MAX >> (31 - lane),
        "%lanemask_gt" => |lane| !(u32::MAX >> (31 - lane)),
        _ => return None,
    })
}

fn read_clock(threads: &mut Threads) -> u64 {
    threads.warp.spin.poll(0);
    spin::now()
}

fn of_warp(name: &str) -> Option<fn(&mut Threads, usize) -> u64> {
    Some(match name {
        "%ntid" => |it, axis| it.slice.launch.shape.block[axis].into(),
        "%ctaid" => |it, axis| it.block_index()[axis].into(),
        "%nctaid" => |it, axis| it.slice.launch.shape.grid[axis].into(),
        "%warpid" => |it, _| it.warp.index as u64,
        "%nwarpid" => |_, _| WARP_SLOTS,
        "%smid" => |it, _| {
            linear(it.block_index(), it.slice.launch.shape.grid)
                % u64::from(it.slice.launch.multiprocessors)
        },
        "%nsmid" => |it, _| it.slice.launch.multiprocessors.into(),
        "%gridid" => |it, _| it.slice.launch.seed,
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => |it, _| read_clock(it),
        "%clock_hi" | "%globaltimer_hi" => |it, _| read_clock(it) >> 32,
        "%dynamic_smem_size" => |it, _| it.slice.launch.shared_bytes.into(),
        "%total_smem_size" => |it, _| {
            it.slice.shared_arrays.iter().map(SharedArray::declared_size).sum::<usize>() as u64
                + u64::from(it.slice.launch.shared_bytes)
        },
        // The headers of cooperative groups find a grid's barrier through these.
        "%envreg1" => |it, _| it.slice.launch.workspace >> 32,
        "%envreg2" => |it, _| it.slice.launch.workspace,
        "%is_explicit_cluster" => |it, _| (it.slice.launch.cluster != [1; 3]).into(),
        "%clusterid" => |it, axis| (it.block_index()[axis] / it.slice.launch.cluster[axis]).into(),
        "%nclusterid" => {
            |it, axis| (it.slice.launch.shape.grid[axis] / it.slice.launch.cluster[axis]).into()
        }
        "%cluster_ctaid" => |it, axis| in_cluster(it)[axis].into(),
        "%cluster_nctaid" => |it, axis| it.slice.launch.cluster[axis].into(),
        "%cluster_ctarank" => |it, _| it.warp.rank as u64,
        "%cluster_nctarank" => |it, _| it.slice.launch.cluster.iter().product::<u32>().into(),
        _ => return None,
    })
}
