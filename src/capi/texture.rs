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

/// A texture object, through which kernels sample a buffer. It keeps the buffer alive. Pass it to a
/// launch with `curail_in_texture`.
pub struct curail_texture;

/// A surface object, through which kernels read and write a CUDA array. It keeps the array alive.
/// Pass it to a launch with `curail_in_surface` or `curail_out_surface`.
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

/// How to make a texture. By default, coordinates are in texels, and a fetch returns the nearest
/// texel without converting it.
#[repr(C)]
pub struct curail_texture_options {
    /// Set this to the struct's `sizeof`.
    pub struct_size: usize,
    /// The format of the texels. It is required, unless the buffer is a CUDA array.
    pub format: curail_format,
    /// The width of a row in bytes. Set it to read linear memory, such as a decoder's surface, as a
    /// 2D image. For a pitched buffer, the default is the buffer's own width. Leave it zero for a
    /// CUDA array.
    pub width: usize,
    /// The image's rows. By default, as many as the range holds.
    pub rows: usize,
    /// The image's pitch. The default is the buffer's own pitch for a pitched buffer, and `width`
    /// for any other.
    pub pitch: usize,
    /// The addressing mode in x, y and z, for coordinates outside the texture.
    pub addressing: [MaybeUninit<curail_addressing>; 3],
    /// If nonzero, a fetch interpolates linearly between neighbouring texels. The texels must be
    /// floats, or `normalized_values` must be set.
    pub linear_filter: u32,
    /// Not zero: coordinates run from 0 to 1.
    pub normalized_coordinates: u32,
    /// If nonzero, 8-bit and 16-bit integers are read as floats: from 0 to 1 if they are unsigned,
    /// and from -1 to 1 if they are signed.
    pub normalized_values: u32,
}

/// Makes a texture over the range `over`. If the buffer is a CUDA array, the range must cover all
/// of it. If the buffer is pitched, or the options give a width, the texture is a 2D image.
/// Otherwise it is a 1D texture for `tex1Dfetch`.
///
/// The call fails if the range is too small or misaligned, or if the device cannot sample this
/// format as the options ask. The error message names the cause.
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

/// Wraps a texture object that someone else owns, which must stay alive while it is in use. A
/// launch that takes the texture is ordered as a read of `over`.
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

/// The driver's handle, which is a `cudaTextureObject_t` too. To use it in a scope, declare the
/// texture's buffer in the scope's `uses`, and keep the texture until the scope has ended. If the
/// scope is captured, keep the texture for as long as the graph lives.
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

/// Wraps a surface object that someone else owns, which must stay alive while it is in use. A
/// launch that takes the surface is ordered as an access to `over`.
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

/// The driver's handle, which is a `cudaSurfaceObject_t` too. To use it in a scope, declare the
/// surface's buffer in the scope's `uses`, and keep the surface until the scope has ended. If the
/// scope is captured, keep the surface for as long as the graph lives.
#[unsafe(no_mangle)]
pub extern "C" fn curail_surface_get_raw(
    surface: *mut curail_surface,
    raw: Option<&mut MaybeUninit<c_ulonglong>>,
) -> curail_status {
    guard("get the raw surface", |_| give(raw, || Ok(SURFACES.get(surface)?.as_raw())))
}
