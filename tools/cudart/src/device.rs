//! Devices, and the settings of their contexts.

use std::ffi::{c_char, c_int};

use crate::context::{current, current_device, primary, reset_device, set_device};
use crate::entry::*;
use crate::registry::renew_managed_variables;

/// The driver's flag for mapped host memory, which the runtime always reports.
const MAP_HOST: u32 = 8;

exports! {
    fn cudaDriverGetVersion(version: *mut c_int) { cu::cuDriverGetVersion(version) }
    fn cudaRuntimeGetVersion(version: Out<u32>) { put(version, 1000 * major_version()) }
    fn cudaGetDeviceCount(count: *mut c_int) { cu::cuDeviceGetCount(count) }
    fn cudaGetDevice(device: Out<CUdevice>) { put(device, current_device()?) }
    fn cudaSetDevice(device: CUdevice) { set_device(device).map(drop) }
    fn cudaChooseDevice(device: Out<CUdevice>) { put(device, 0) }
    fn cudaInitDevice(device: CUdevice) { primary(device).map(drop) }
    fn cudaDeviceReset | cudaThreadExit() { reset_device().and_then(|()| renew_managed_variables()) }
    fn cudaDeviceGetAttribute(value: *mut c_int, attribute: u32, device: CUdevice) { cu::cuDeviceGetAttribute(value, attribute, device) }
    fn cudaDeviceGetPCIBusId(text: *mut c_char, length: c_int, device: CUdevice) { cu::cuDeviceGetPCIBusId(text, length, device) }
    fn cudaDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) { cu::cuDeviceCanAccessPeer(can, device, peer) }
    fn cudaProfilerStart | cudaProfilerStop() { current().map(drop) }

    fn cudaSetDeviceFlags(flags: u32) {
        match get(|version| cu::cuDriverGetVersion(version))? {
            ..11000 => cu::cuDevicePrimaryCtxSetFlags(current_device()?, flags & !MAP_HOST),
            _ => cu::cuDevicePrimaryCtxSetFlags_v2(current_device()?, flags & !MAP_HOST),
        }
    }

    fn cudaGetDeviceFlags(flags: Out<u32>) {
        let device = current_device()?;
        put(flags, get(|flags| cu::cuDevicePrimaryCtxGetState(device, flags, &mut 0))? | MAP_HOST)
    }
}

exports! { in_context:
    fn cudaDeviceEnablePeerAccess(peer: CUdevice, flags: u32) { cu::cuCtxEnablePeerAccess(primary(peer)?, flags) }
    fn cudaDeviceDisablePeerAccess(peer: CUdevice) { cu::cuCtxDisablePeerAccess(primary(peer)?) }
    fn cudaDeviceSetLimit(limit: u32, value: usize) { cu::cuCtxSetLimit(limit, value) }
    // The simulator has no caches or banks to configure.
    fn cudaDeviceSetCacheConfig | cudaDeviceSetSharedMemConfig(preference: u32) { valid(preference <= CU_FUNC_CACHE_PREFER_EQUAL) }
    fn cudaDeviceGetCacheConfig(preference: Out<u32>) { put(preference, CU_FUNC_CACHE_PREFER_NONE) }
}

forward! {
    cudaDeviceSynchronize | cudaThreadSynchronize => cuCtxSynchronize();
    cudaDeviceGetLimit => cuCtxGetLimit(value: *mut usize, limit: u32);
    cudaDeviceGetStreamPriorityRange => cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
}
