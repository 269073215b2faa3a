//! `cudaDeviceProp`, whose layout differs in each version of the toolkit.

use std::ops::RangeInclusive;

use crate::entry::*;

/// The name, the UUID, the LUID and its mask come first, and the size of the memory after their padding.
const NAME_SIZE: usize = 256;
const HEADER_SIZE: usize = 288;

/// A run of fields, by the numbers of the device attributes that they hold.
enum Fields {
    Ints(&'static [u32]),
    Sizes(&'static [u32]),
}

use Fields::*;

const ALL: RangeInclusive<u32> = 11..=13;
const BEFORE_13: RangeInclusive<u32> = 11..=12;

/// The fields in their order, with the versions that have them.
const LAYOUT: &[(Fields, RangeInclusive<u32>)] = &[
    // From sharedMemPerBlock to maxGridSize.
    (Sizes(&[8]), ALL),
    (Ints(&[12, 10]), ALL),
    (Sizes(&[11]), ALL),
    (Ints(&[1, 2, 3, 4, 5, 6, 7]), ALL),
    // From clockRate to computeMode.
    (Ints(&[13]), BEFORE_13),
    (Sizes(&[9]), ALL),
    (Ints(&[75, 76]), ALL),
    (Sizes(&[14, 51]), ALL),
    (Ints(&[15]), BEFORE_13),
    (Ints(&[16]), ALL),
    (Ints(&[17]), BEFORE_13),
    (Ints(&[18, 19]), ALL),
    (Ints(&[20]), BEFORE_13),
    // The limits of textures and surfaces.
    (Ints(&[21, 77]), ALL),
    (Ints(&[69]), BEFORE_13),
    (
        Ints(&[
            22, 23, 73, 74, 70, 71, 72, 45, 46, 24, 25, 26, 47, 48, 49, 52, 42, 43, 27, 28, 29, 53,
            54,
        ]),
        ALL,
    ),
    (Ints(&[55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68]), ALL),
    (Sizes(&[30]), ALL),
    // From concurrentKernels to localL1CacheSupported.
    (Ints(&[31, 32, 33, 34, 50, 35, 40, 41]), ALL),
    (Ints(&[36]), BEFORE_13),
    (Ints(&[37, 38, 108, 39, 78, 79, 80]), ALL),
    // From sharedMemPerMultiprocessor to cooperativeMultiDeviceLaunch.
    (Sizes(&[81]), ALL),
    (Ints(&[82, 83, 84, 85, 86]), ALL),
    (Ints(&[87]), BEFORE_13),
    (Ints(&[88, 89, 90, 91, 95]), ALL),
    (Ints(&[96]), BEFORE_13),
    // From sharedMemPerBlockOptin to reservedSharedMemPerBlock.
    (Sizes(&[97]), ALL),
    (Ints(&[100, 101, 106, 109]), ALL),
    (Sizes(&[111]), ALL),
    // From hostRegisterSupported to unifiedFunctionPointers, and from deviceNumaConfig to the end.
    (Ints(&[99, 112, 113, 114, 115, 116, 117, 118, 119, 121, 125, 120, 129]), 12..=13),
    (Ints(&[130, 131, 133, 134, 139, 140, 143]), 13..=13),
];

fn properties(device: CUdevice) -> Result<Vec<u8>> {
    let (mut bytes, version) = (vec![0_u8; HEADER_SIZE], major_version());
    // SAFETY: the name and the UUID have room, and the other pointers are to live locals.
    let (memory, driver) = unsafe {
        cu::cuDeviceGetName(bytes.as_mut_ptr().cast(), NAME_SIZE as i32, device)?;
        cu::cuDeviceGetUuid(bytes[NAME_SIZE..].as_mut_ptr().cast(), device)?;
        (
            get(|size| cu::cuDeviceTotalMem_v2(size, device))?,
            get(|version| cu::cuDriverGetVersion(version))?,
        )
    };
    bytes.extend(memory.to_le_bytes());
    for (fields, _) in LAYOUT.iter().filter(|(_, versions)| versions.contains(&version)) {
        let (attributes, size) = match *fields {
            Ints(attributes) => (attributes, 4),
            Sizes(attributes) => (attributes, 8),
        };
        bytes.resize(bytes.len().next_multiple_of(size), 0);
        for &attribute in attributes {
            // An older driver refuses the question, and `curail run` would report that.
            let is_unknown =
                attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED && driver < 11020;
            let value = if is_unknown {
                0
            } else {
                // SAFETY: the pointer is to a live local.
                get(|value| unsafe { cu::cuDeviceGetAttribute(value, attribute, device) })?
            };
            bytes.extend(&i64::from(value).to_le_bytes()[..size]);
        }
    }
    Ok(bytes)
}

exports! {
    fn cudaGetDeviceProperties | cudaGetDeviceProperties_v2(out: *mut u8, device: CUdevice) {
        valid(!out.is_null())?;
        properties(device).map(|bytes| out.copy_from(bytes.as_ptr(), bytes.len()))
    }
}
