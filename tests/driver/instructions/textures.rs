//! Makes the texture or the surface that a case's words describe.

use curail_testing::raw::*;

use super::values::scramble;

const SIZE: [usize; 3] = [13, 7, 5];
const PITCH: usize = 512;

pub fn create(words: &str, stream: CUstream) -> u64 {
    let has = |word: &str| words.split_whitespace().any(|known| known == word);
    let flags = |list: &[(&str, u32)]| {
        list.iter().filter(|(word, _)| has(word)).map(|pair| pair.1).sum::<u32>()
    };
    let format = flags(&[
        ("u8", CU_AD_FORMAT_UNSIGNED_INT8),
        ("s8", CU_AD_FORMAT_SIGNED_INT8),
        ("u16", CU_AD_FORMAT_UNSIGNED_INT16),
        ("s16", CU_AD_FORMAT_SIGNED_INT16),
        ("u32", CU_AD_FORMAT_UNSIGNED_INT32),
        ("f16", CU_AD_FORMAT_HALF),
        ("f32", CU_AD_FORMAT_FLOAT),
    ]);
    let channels = if has("four") { 4 } else { 1 };
    let texel = (channels
        * flags(&[
            ("u8", 1),
            ("s8", 1),
            ("u16", 2),
            ("s16", 2),
            ("f16", 2),
            ("u32", 4),
            ("f32", 4),
        ])) as usize;
    let word = |index| match scramble(index) as u32 {
        bits if has("f32") => (bits as f32 / u32::MAX as f32).to_bits(),
        bits if has("f16") => bits & 0xbfff_bfff,
        bits => bits,
    };
    let memory = upload(
        &Vec::from_iter(
            (0..(PITCH * SIZE[1] * SIZE[2] / 4) as u64).flat_map(|index| word(index).to_le_bytes()),
        ),
        stream,
    );

    let mut resource = CUDA_RESOURCE_DESC::default();
    let [width, height, depth] = SIZE;
    if has("linear") {
        resource.resType = CU_RESOURCE_TYPE_LINEAR;
        resource.res.linear = CUDA_RESOURCE_DESC_res_linear {
            devPtr: memory,
            format,
            numChannels: channels,
            sizeInBytes: width * texel,
        };
    } else if has("pitched") {
        resource.resType = CU_RESOURCE_TYPE_PITCH2D;
        resource.res.pitch2D = CUDA_RESOURCE_DESC_res_pitch2D {
            devPtr: memory,
            format,
            numChannels: channels,
            width,
            height,
            pitchInBytes: PITCH,
        };
    } else {
        let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: if has("1d") { 0 } else { height },
            Depth: if has("3d") || has("layers") { depth } else { 0 },
            Format: format,
            NumChannels: channels,
            Flags: flags(&[
                ("layers", CUDA_ARRAY3D_LAYERED),
                ("surface", CUDA_ARRAY3D_SURFACE_LDST),
                ("gather", CUDA_ARRAY3D_TEXTURE_GATHER),
            ]),
        };
        let array = get!(cuArray3DCreate_v2(&descriptor));
        let copy = CUDA_MEMCPY3D {
            srcMemoryType: CU_MEMORYTYPE_DEVICE,
            srcDevice: memory,
            srcPitch: PITCH,
            srcHeight: height,
            dstMemoryType: CU_MEMORYTYPE_ARRAY,
            dstArray: array,
            WidthInBytes: width * texel,
            Height: descriptor.Height.max(1),
            Depth: descriptor.Depth.max(1),
            ..Default::default()
        };
        ok!(cuMemcpy3DAsync_v2(&copy, stream));
        resource.res.array.hArray = array;
    }
    if has("surface") {
        return get!(cuSurfObjectCreate(&resource));
    }
    let sampling = CUDA_TEXTURE_DESC {
        addressMode: [flags(&[
            ("clamp", CU_TR_ADDRESS_MODE_CLAMP),
            ("mirror", CU_TR_ADDRESS_MODE_MIRROR),
            ("border", CU_TR_ADDRESS_MODE_BORDER),
        ]); 3],
        filterMode: flags(&[("filtered", CU_TR_FILTER_MODE_LINEAR)]),
        flags: flags(&[
            ("integers", CU_TRSF_READ_AS_INTEGER),
            ("normalized", CU_TRSF_NORMALIZED_COORDINATES),
            ("srgb", CU_TRSF_SRGB),
        ]),
        borderColor: [if has("f32") { 0.25 } else { 0.0 }; 4],
        ..Default::default()
    };
    get!(cuTexObjectCreate(&resource, &sampling, std::ptr::null()))
}
