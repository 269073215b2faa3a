//! Fetches from texture objects, and loads and stores on surface objects.

use curail_ptx::tree::Operand;

use crate::compile::decoder::Decoder;
use crate::compile::types::{Kind, SINGLE, Type, U32, U64};
use crate::fault::{FaultKind, Result};
use crate::float::{F16, Rounding};
use crate::run::threads::{Source, Threads, lanes};
use crate::texture::{Tap, Texture};

/// An operand such as `[texture, {layer, x, y}]`.
struct Point {
    object: Source,
    layer: Option<Source>,
    coordinates: Vec<Source>,
}

impl Point {
    fn take(decoder: &mut Decoder, of: Type) -> Option<Self> {
        let geometry = decoder.one_of(&["1d", "2d", "3d", "a1d", "a2d"])?;
        let axes = geometry.trim_matches(['a', 'd']).parse().ok()?;
        let Operand::Address { base, offset: 0, more } = decoder.operand()? else { return None };
        let mut coordinates =
            decoder.sources_of(more.first().filter(|_| more.len() == 1)?, of)?.into_iter();
        let layer = if geometry.starts_with('a') { Some(coordinates.next()?) } else { None };
        let coordinates =
            Some(Vec::from_iter(coordinates.take(axes))).filter(|found| found.len() == axes)?;
        Some(Self { object: object_of(decoder, base)?, layer, coordinates })
    }
}

fn object_of(decoder: &mut Decoder, operand: &Operand) -> Option<Source> {
    if let Operand::Symbol(..) = operand {
        decoder.problem = Some("uses a texture or surface reference, and the simulator has only the objects that replaced them".into());
        return None;
    }
    decoder.source_of(operand, U64)
}

fn find(threads: &mut Threads, object: Source, lane: usize) -> Result<Texture> {
    let handle = threads.read(object)[lane];
    let known = threads.slice.texture.filter(|known| known.0 == handle);
    threads.slice.texture = known.or_else(|| Some((handle, threads.slice.device.texture(handle)?)));
    let gone = || {
        threads.fault(
            lane,
            FaultKind::IllegalAddress,
            format!(
                "uses {handle:#x} as a texture or surface, but that object or its memory is gone"
            ),
        )
    };
    threads.slice.texture.map(|found| found.1).ok_or_else(gone)
}

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    match decoder.name {
        "tex" | "tld4" => fetch(decoder),
        "suld" | "sust" => access_surface(decoder),
        _ => {
            let axis = decoder
                .take(|word| ["width", "height", "depth"].iter().position(|&name| name == word))?;
            let target = decoder.next_type().and(decoder.target())?;
            let Operand::Address { base, .. } = decoder.operand()? else { return None };
            let object = object_of(decoder, base)?;
            decoder.effect(move |threads| {
                lanes(threads.mask).try_for_each(|lane| {
                    find(threads, object, lane)
                        .map(|found| threads.register(target)[lane] = found.size[axis])
                })
            });
            Some(())
        }
    }
}

fn fetch(decoder: &mut Decoder) -> Option<()> {
    let gathered = decoder.take(|word| ["r", "g", "b", "a"].iter().position(|&name| name == word));
    let (result, of, targets) = (decoder.next_type()?, decoder.next_type()?, decoder.targets()?);
    let point = Point::take(decoder, of).filter(|_| decoder.vector_length() == targets.len())?;
    // The simulator has no mipmaps, so every level of detail is the first.
    let details =
        decoder.take(|word| ["base", "level", "grad"].iter().position(|&name| name == word));
    (0..details.unwrap_or(0)).try_for_each(|_| decoder.operand().map(drop))?;
    let offsets =
        decoder.operand().map_or(Some(Vec::new()), |list| decoder.sources_of(list, U32))?;
    decoder.effect(move |threads| {
        for lane in lanes(threads.mask) {
            let texture = find(threads, point.object, lane)?;
            let blends = gathered.is_some() || texture.is_filtered && texture.gives_floats();
            let layer = point.layer.map_or(0, |layer| {
                u64::from(threads.read(layer)[lane] as u16).min(texture.size[2] - 1)
            });
            let mut taps = [0, 0, layer].map(|index| [(Some(index), 1.0), (None, 0.0)]);
            // A GPU takes a line for an image of one row, and reads at that row's edge.
            if of == SINGLE {
                taps[1] = texture.taps(1, 0.0, 0, blends);
            }
            for (axis, &coordinate) in point.coordinates.iter().enumerate() {
                let bits = threads.read(coordinate)[lane] as u32;
                let offset = offsets
                    .get(axis)
                    .map_or(0, |&offset| i64::from((threads.read(offset)[lane] as i8) << 4 >> 4));
                taps[axis] = match of == SINGLE {
                    true => texture.taps(axis, f32::from_bits(bits), offset, blends),
                    false => {
                        [(texture.index(axis, i64::from(bits as i32) + offset), 1.0), (None, 0.0)]
                    }
                };
            }
            let values = match gathered {
                Some(channel) => gather(threads, lane, &texture, taps, channel)?,
                None => blend(threads, lane, &texture, taps)?,
            };
            let values = values.map(|bits| match result.kind {
                Kind::Float(F16) => {
                    F16.encode(f32::from_bits(bits).into(), Rounding::NearestEven, false)
                }
                _ => bits.into(),
            });
            let values = if result.is_pair {
                [values[0] | values[1] << 16, values[2] | values[3] << 16, 0, 0]
            } else {
                values
            };
            targets
                .iter()
                .zip(values)
                .for_each(|(&target, value)| threads.register(target)[lane] = value);
        }
        Ok(())
    });
    Some(())
}

fn texel(
    threads: &mut Threads,
    lane: usize,
    texture: &Texture,
    indices: [Option<u64>; 3],
) -> Result<[u32; 4]> {
    let [Some(x), Some(y), Some(z)] = indices else {
        return Ok(std::array::from_fn(|index| {
            if index < texture.channels { texture.border[index] } else { 0 }
        }));
    };
    let (mut values, address) = ([0; 4], texture.address_of([x * texture.texel_size(), y, z]));
    for (index, value) in values.iter_mut().enumerate().take(texture.channels) {
        let stored = threads.read_number(
            lane,
            address + (index * texture.channel_size) as u64,
            texture.channel_size,
        )?;
        *value = texture.widen(index, stored as u32);
    }
    Ok(values)
}

fn blend(
    threads: &mut Threads,
    lane: usize,
    texture: &Texture,
    taps: [[Tap; 2]; 3],
) -> Result<[u32; 4]> {
    let mut sums = [0.0; 4];
    for corner in 0..8 {
        let chosen: [Tap; 3] = std::array::from_fn(|axis| taps[axis][corner >> axis & 1]);
        match chosen.iter().map(|tap| tap.1).product() {
            0.0 => {}
            1.0 => return texel(threads, lane, texture, chosen.map(|tap| tap.0)),
            weight => {
                let values = texel(threads, lane, texture, chosen.map(|tap| tap.0))?;
                sums.iter_mut().zip(values).for_each(|(sum, bits): (&mut f64, _)| {
                    *sum += weight * f64::from(f32::from_bits(bits))
                });
            }
        }
    }
    Ok(sums.map(|sum| (sum as f32).to_bits()))
}

/// One channel of the four texels around a point, anticlockwise from the lower left.
fn gather(
    threads: &mut Threads,
    lane: usize,
    texture: &Texture,
    [x, y, z]: [[Tap; 2]; 3],
    channel: usize,
) -> Result<[u32; 4]> {
    let mut values = [0; 4];
    for (value, (column, row)) in values.iter_mut().zip([(0, 1), (1, 1), (1, 0), (0, 0)]) {
        *value = texel(threads, lane, texture, [x[column].0, y[row].0, z[0].0])?[channel];
    }
    Ok(values)
}

fn access_surface(decoder: &mut Decoder) -> Option<()> {
    decoder.ignore(|word| ["ca", "cg", "cs", "cv", "wb", "wt"].contains(&word));
    let (of, length) = (decoder.next_type().filter(|_| decoder.has("b"))?, decoder.vector_length());
    let targets = if decoder.name == "suld" { decoder.targets()? } else { Vec::new() };
    let point = Point::take(decoder, U32)?;
    let sources =
        decoder.operand().map_or(Some(Vec::new()), |list| decoder.sources_of(list, of))?;
    let mode = decoder
        .one_of(&["trap", "clamp", "zero"])
        .filter(|_| targets.len() + sources.len() == length)?;
    let (traps, clamps, size) = (mode == "trap", mode == "clamp", of.size() as usize);
    decoder.effect(move |threads| {
        for lane in lanes(threads.mask) {
            let surface = find(threads, point.object, lane)?;
            let mut at =
                [0, 0, point.layer.map_or(0, |layer| threads.read(layer)[lane] as u16 as i64)];
            at.iter_mut()
                .zip(&point.coordinates)
                .for_each(|(at, &source)| *at = threads.read(source)[lane] as i32 as i64);
            // The first coordinate counts bytes.
            let (width, [_, rows, layers]) =
                ((size * length) as i64, surface.size.map(|side| side as i64));
            let last = [
                (surface.size[0] * surface.texel_size()) as i64 / width * width - width,
                rows - 1,
                layers - 1,
            ];
            let is_inside = (0..3).all(|axis| (0..=last[axis]).contains(&at[axis]));
            if at[0] % width != 0 {
                return Err(threads.fault(
                    lane,
                    FaultKind::MisalignedAddress,
                    format!(
                        "uses {width} bytes at byte {} of a surface's row, which is misaligned",
                        at[0]
                    ),
                ));
            } else if traps && !is_inside {
                return Err(threads.fault(
                    lane,
                    FaultKind::IllegalAddress,
                    format!("uses the point {at:?}, which is outside its surface"),
                ));
            }
            let start =
                surface.address_of([0, 1, 2].map(|axis| at[axis].min(last[axis]).max(0) as u64));
            let addresses = (start..).step_by(size);
            for (&target, address) in targets.iter().zip(addresses.clone()) {
                threads.register(target)[lane] = if is_inside || clamps {
                    threads.read_number(lane, address, size)?
                } else {
                    0
                };
            }
            for (&source, address) in sources.iter().zip(addresses).filter(|_| is_inside || clamps)
            {
                threads.write_bytes(
                    lane,
                    address,
                    &threads.read(source)[lane].to_le_bytes()[..size],
                )?;
            }
        }
        Ok(())
    });
    Some(())
}
