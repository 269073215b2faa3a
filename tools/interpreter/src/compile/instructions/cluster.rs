//! The barrier of a cluster, and the addresses of its other blocks' shared memory.

use crate::compile::decoder::Decoder;
use crate::compile::types::U64;
use crate::run::memory::RANK_SHIFT;
use crate::run::threads::{WARP, lanes};

const RANK_BITS: u64 = u32::MAX as u64 >> RANK_SHIFT << RANK_SHIFT;

pub fn barrier(decoder: &mut Decoder) -> Option<()> {
    decoder.ignore(|word| ["aligned", "release", "relaxed", "acquire"].contains(&word));
    if decoder.one_of(&["arrive", "wait"])? == "arrive" {
        decoder.effect(|threads| {
            lanes(threads.mask)
                .for_each(|lane| threads.cluster.arrivals[threads.warp.number][lane] += 1);
            Ok(())
        });
        return Some(());
    }
    let is_early = decoder.scope.new_register();
    decoder.fill(is_early, |threads| {
        let fewest = threads.cluster.arrivals.as_flattened().iter().copied().min().unwrap_or(0);
        threads.warp.spin.poll(fewest.into());
        threads.cluster.arrivals[threads.warp.number].map(|own| (own > fewest).into())
    });
    decoder.repeat_while(is_early);
    Some(())
}

pub fn address(decoder: &mut Decoder) -> Option<()> {
    decoder.has("shared::cluster");
    let of = decoder.next_type()?;
    if decoder.name == "mapa" {
        return decoder.map(of, |[address, rank]| {
            address & !RANK_BITS | (rank.wrapping_add(1) << RANK_SHIFT & RANK_BITS)
        });
    }
    let (target, address) = (decoder.target()?, decoder.source(U64)?);
    decoder.fill(target, move |threads| -> [u64; WARP] {
        threads.read(address).map(|address| {
            ((address & RANK_BITS) >> RANK_SHIFT).checked_sub(1).unwrap_or(threads.warp.rank as u64)
        })
    });
    Some(())
}
