//! Textures and surfaces.

use std::ffi::c_ulonglong;
use std::mem::MaybeUninit;

use self::curail_addressing::*;
use super::arguments::{decode, give, read_options};
use super::array::{curail_format, format};
use super::guard::{destroy, guard};
use super::range::{Buffers, curail_range};
use super::status::curail_status;
use super::table::{Kind, Table};
use crate::{Addressing, Surface, Texture, TextureOptions};

/// Lets kernels sample a buffer, which it keeps alive. Pass it with `curail_in_texture`.
pub struct curail_texture;

/// Lets kernels read and write an array, which it keeps alive. Pass it with `curail_in_surface` or
/// `curail_out_surface`.
pub struct curail_surface;

pub(super) static TEXTURES: Table<curail_texture, Texture> = Table::new(Kind::Texture);
pub(super) static SURFACES: Table<curail_surface, Surface> = Table::new(Kind::Surface);

/// What a texture gives for coordinates outside it.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum curail_addressing {
    /// The nearest texel.
    CURAIL_ADDRESSING_CLAMP = 0,
    /// Zero.
    CURAIL_ADDRESSING_BORDER = 1,
    /// The texture repeats. It needs normalized coordinates.
    CURAIL_ADDRESSING_WRAP = 2,
    /// The texture repeats, mirrored each time. It needs normalized coordinates.
    CURAIL_ADDRESSING_MIRROR = 3,
}

/// How to make a texture. By default it gives the nearest texel as it is stored, at coordinates that
/// count texels.
#[repr(C)]
pub struct curail_texture_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// It must be given, except for an array.
    pub format: curail_format,
    /// Reads a range that is not an array as an image with rows of this many bytes, as a decoder's
    /// surface needs. A pitched buffer's own width is the default.
    pub width: usize,
    /// The image's rows. By default, as many as the range holds.
    pub rows: usize,
    /// The image's pitch. By default, a pitched buffer's own, or else the width.
    pub pitch: usize,
    /// What lies outside the texture in x, y and z.
    pub addressing: [MaybeUninit<curail_addressing>; 3],
    /// Not zero: blends neighbouring texels. The values must be floats, or normalized.
    pub linear_filter: u32,
    /// Not zero: coordinates run from 0 to 1.
    pub normalized_coordinates: u32,
    /// Not zero: integers of 8 or 16 bits come as floats from 0 to 1, or from -1 if they are signed.
    pub normalized_values: u32,
}

/// Makes a texture over all of an array, over the rows of an image, or else over a line of texels for
/// `tex1Dfetch`.
///
/// The message names the cause if the range is too small or misaligned, or if the device cannot sample
/// this format as the options ask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_texture_create(
    over: curail_range,
    options: *const curail_texture_options,
    texture: Option<&mut MaybeUninit<*mut curail_texture>>,
) -> curail_status {
    const MODES: [(curail_addressing, Addressing); 4] = [
        (CURAIL_ADDRESSING_CLAMP, Addressing::Clamp),
        (CURAIL_ADDRESSING_BORDER, Addressing::Border),
        (CURAIL_ADDRESSING_WRAP, Addressing::Wrap),
        (CURAIL_ADDRESSING_MIRROR, Addressing::Mirror),
    ];
    guard("create a texture", |_| {
        // SAFETY: the struct is plain data, and as large as it says.
        let (over, given) = (Buffers::default().slice(over)?, unsafe { read_options(options) }?);
        let [x, y, z] = given.addressing.map(|mode| decode(mode, &MODES, "curail_addressing"));
        let options = TextureOptions::new()
            .image(given.width, given.rows, given.pitch)
            .addressing([x?, y?, z?])
            .linear_filter(given.linear_filter != 0)
            .normalized_coordinates(given.normalized_coordinates != 0)
            .normalized_values(given.normalized_values != 0);
        give(texture, || Ok(TEXTURES.insert(Texture::over(&over, format(given.format)?, options)?)))
    })
}

/// Wraps someone else's texture object, which must live while it is in use. Launches declare `over` for
/// it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_texture_borrow(
    over: curail_range,
    raw: c_ulonglong,
    texture: Option<&mut MaybeUninit<*mut curail_texture>>,
) -> curail_status {
    guard("borrow a texture", |_| {
        let over = Buffers::default().slice(over)?;
        // SAFETY: the caller's promise.
        give(texture, || Ok(TEXTURES.insert(unsafe { Texture::borrow(&over, raw) }?)))
    })
}

/// Releases the handle. Launches that are queued go on.
#[unsafe(no_mangle)]
pub extern "C" fn curail_texture_destroy(texture: *mut curail_texture) -> curail_status {
    destroy("destroy the texture", &TEXTURES, texture)
}

/// The driver's handle, which is a `cudaTextureObject_t` too. For work in a scope, declare the buffer,
/// and keep the texture until the scope has ended, or for as long as a graph of it lives.
#[unsafe(no_mangle)]
pub extern "C" fn curail_texture_get_raw(
    texture: *mut curail_texture,
    raw: Option<&mut MaybeUninit<c_ulonglong>>,
) -> curail_status {
    guard("get the raw texture", |_| give(raw, || Ok(TEXTURES.get(texture)?.as_raw())))
}

/// Makes a surface over all of an array.
#[unsafe(no_mangle)]
pub extern "C" fn curail_surface_create(
    over: curail_range,
    surface: Option<&mut MaybeUninit<*mut curail_surface>>,
) -> curail_status {
    guard("create a surface", |_| {
        let over = Buffers::default().slice(over)?;
        give(surface, || Ok(SURFACES.insert(Surface::new(&over)?)))
    })
}

/// Wraps someone else's surface object, which must live while it is in use. Launches declare `over` for
/// it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn curail_surface_borrow(
    over: curail_range,
    raw: c_ulonglong,
    surface: Option<&mut MaybeUninit<*mut curail_surface>>,
) -> curail_status {
    guard("borrow a surface", |_| {
        let over = Buffers::default().slice(over)?;
        // SAFETY: the caller's promise.
        give(surface, || Ok(SURFACES.insert(unsafe { Surface::borrow(&over, raw) }?)))
    })
}

/// Releases the handle. Launches that are queued go on.
#[unsafe(no_mangle)]
pub extern "C" fn curail_surface_destroy(surface: *mut curail_surface) -> curail_status {
    destroy("destroy the surface", &SURFACES, surface)
}

/// The driver's handle, which is a `cudaSurfaceObject_t` too. For work in a scope, declare the buffer,
/// and keep the surface until the scope has ended, or for as long as a graph of it lives.
#[unsafe(no_mangle)]
pub extern "C" fn curail_surface_get_raw(
    surface: *mut curail_surface,
    raw: Option<&mut MaybeUninit<c_ulonglong>>,
) -> curail_status {
    guard("get the raw surface", |_| give(raw, || Ok(SURFACES.get(surface)?.as_raw())))
}
