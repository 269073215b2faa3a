//! Arrays, and texture and surface objects.

use std::ffi::c_int;

use crate::entry::*;
use crate::memory::Extent;

/// `cudaReadModeElementType`.
const READS_ELEMENTS: u32 = 0;
/// The driver's formats, each with its `cudaChannelFormatKind` and its bits.
const FORMATS: [(CUarray_format, c_int, c_int); 8] = [
    (CU_AD_FORMAT_SIGNED_INT8, 0, 8),
    (CU_AD_FORMAT_SIGNED_INT16, 0, 16),
    (CU_AD_FORMAT_SIGNED_INT32, 0, 32),
    (CU_AD_FORMAT_UNSIGNED_INT8, 1, 8),
    (CU_AD_FORMAT_UNSIGNED_INT16, 1, 16),
    (CU_AD_FORMAT_UNSIGNED_INT32, 1, 32),
    (CU_AD_FORMAT_HALF, 2, 16),
    (CU_AD_FORMAT_FLOAT, 2, 32),
];

/// `cudaChannelFormatDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Channels {
    bits: [c_int; 4],
    kind: c_int,
}

impl Channels {
    /// The driver's format, and the number of channels.
    fn format(self) -> Result<(CUarray_format, u32)> {
        let count = self.bits.iter().take_while(|&&bits| bits == self.bits[0]).count();
        let found = FORMATS.iter().find(|format| (format.1, format.2) == (self.kind, self.bits[0]));
        let is_regular = count != 3 && self.bits[count..].iter().all(|&bits| bits == 0);
        Ok((found.filter(|_| is_regular).ok_or(INVALID_CHANNEL_DESCRIPTOR)?.0, count as u32))
    }

    fn of(array: CUarray) -> Result<(Self, CUDA_ARRAY3D_DESCRIPTOR)> {
        // SAFETY: the simulator checks the handle, and the pointer is to a live local.
        let descriptor: CUDA_ARRAY3D_DESCRIPTOR =
            get(|descriptor| unsafe { cu::cuArray3DGetDescriptor_v2(descriptor, array) })?;
        let &(_, kind, bits) = FORMATS
            .iter()
            .find(|format| format.0 == descriptor.Format)
            .ok_or(INVALID_CHANNEL_DESCRIPTOR)?;
        Ok((
            Self {
                bits: [0, 1, 2, 3]
                    .map(|index| if index < descriptor.NumChannels { bits } else { 0 }),
                kind,
            },
            descriptor,
        ))
    }
}

pub fn texel_size(array: CUarray) -> Result<usize> {
    Channels::of(array).map(|(channels, _)| channels.bits.iter().sum::<c_int>() as usize / 8)
}

/// `cudaResourceDesc`. Its type says how many of the other fields are set.
#[repr(C)]
struct Resource {
    kind: CUresourcetype,
    /// An array, or an address.
    memory: u64,
    channels: Channels,
    /// The size in bytes of linear memory, or the width, the height and the pitch of rows.
    sizes: [usize; 3],
}

impl Resource {
    fn convert(&self) -> Result<CUDA_RESOURCE_DESC> {
        let (mut converted, devPtr, [width, height, pitchInBytes]) = (
            CUDA_RESOURCE_DESC { resType: self.kind, ..Default::default() },
            self.memory,
            self.sizes,
        );
        match self.kind {
            CU_RESOURCE_TYPE_LINEAR => {
                let (format, numChannels) = self.channels.format()?;
                converted.res.linear = CUDA_RESOURCE_DESC_res_linear {
                    devPtr,
                    format,
                    numChannels,
                    sizeInBytes: width,
                };
            }
            CU_RESOURCE_TYPE_PITCH2D => {
                let (format, numChannels) = self.channels.format()?;
                converted.res.pitch2D = CUDA_RESOURCE_DESC_res_pitch2D {
                    devPtr,
                    format,
                    numChannels,
                    width,
                    height,
                    pitchInBytes,
                };
            }
            _ => converted.res.array.hArray = self.memory as CUarray,
        }
        Ok(converted)
    }

    fn has_floats(&self) -> Result<bool> {
        Ok(if self.kind == CU_RESOURCE_TYPE_ARRAY {
            Channels::of(self.memory as CUarray)?.0
        } else {
            self.channels
        }
        .kind
            == FORMATS[7].1)
    }
}

/// The start of `cudaTextureDesc`. The rest is about mipmaps, which the simulator does not have.
#[repr(C)]
struct Sampling {
    address_modes: [CUaddress_mode; 3],
    filter: CUfilter_mode,
    read_mode: u32,
    is_srgb: c_int,
    border: [f32; 4],
    has_normalized_coordinates: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn cudaCreateChannelDesc(
    x: c_int,
    y: c_int,
    z: c_int,
    w: c_int,
    kind: c_int,
) -> Channels {
    Channels { bits: [x, y, z, w], kind }
}

unsafe fn create_array(
    array: *mut CUarray,
    channels: Option<&Channels>,
    size: Extent,
    Flags: u32,
) -> Result {
    let (Format, NumChannels) = given(channels)?.format()?;
    let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
        Width: size.width,
        Height: size.height,
        Depth: size.depth,
        Format,
        NumChannels,
        Flags,
    };
    // SAFETY: the output is the program's.
    unsafe { cu::cuArray3DCreate_v2(array, &descriptor) }
}

exports! { in_context:
    fn cudaDestroyTextureObject(texture: CUtexObject) { if texture == 0 { Ok(()) } else { cu::cuTexObjectDestroy(texture) } }
    fn cudaDestroySurfaceObject(surface: CUsurfObject) { if surface == 0 { Ok(()) } else { cu::cuSurfObjectDestroy(surface) } }

    fn cudaMallocArray(array: *mut CUarray, channels: Option<&Channels>, width: usize, height: usize, flags: u32) {
        create_array(array, channels, Extent { width, height, depth: 0 }, flags)
    }

    fn cudaMalloc3DArray(array: *mut CUarray, channels: Option<&Channels>, size: Extent, flags: u32) { create_array(array, channels, size, flags) }
    fn cudaFreeArray(array: CUarray) { if array.is_null() { Ok(()) } else { cu::cuArrayDestroy(array) } }
    fn cudaGetChannelDesc(channels: Out<Channels>, array: CUarray) { put(channels, Channels::of(array)?.0) }

    // Each of the outputs may be null.
    fn cudaArrayGetInfo(channels: Out<Channels>, size: Out<Extent>, flags: Out<u32>, array: CUarray) {
        let (found, descriptor) = Channels::of(array)?;
        channels.map(|out| out.write(found));
        size.map(|out| out.write(Extent { width: descriptor.Width, height: descriptor.Height, depth: descriptor.Depth }));
        flags.map(|out| out.write(descriptor.Flags));
        Ok(())
    }

    fn cudaCreateSurfaceObject(surface: *mut CUsurfObject, resource: Option<&Resource>) {
        cu::cuSurfObjectCreate(surface, &given(resource)?.convert()?)
    }

    fn cudaCreateTextureObject | cudaCreateTextureObject_v2(
        texture: *mut CUtexObject, resource: Option<&Resource>, sampling: Option<&Sampling>, view: *const CUDA_RESOURCE_VIEW_DESC
    ) {
        let (resource, sampling) = (given(resource)?, given(sampling)?);
        let reads_integers = sampling.read_mode == READS_ELEMENTS && !resource.has_floats()?;
        require(!(reads_integers && sampling.filter == CU_TR_FILTER_MODE_LINEAR), INVALID_FILTER_SETTING)?;
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let flags = flag(reads_integers, CU_TRSF_READ_AS_INTEGER)
            | flag(sampling.has_normalized_coordinates != 0, CU_TRSF_NORMALIZED_COORDINATES)
            | flag(sampling.is_srgb != 0, CU_TRSF_SRGB);
        let sampling = CUDA_TEXTURE_DESC {
            addressMode: sampling.address_modes, filterMode: sampling.filter, flags, borderColor: sampling.border, ..Default::default()
        };
        cu::cuTexObjectCreate(texture, &resource.convert()?, &sampling, view)
    }
}
