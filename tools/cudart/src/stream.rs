//! Streams, events and host functions.

use std::ffi::{c_int, c_void};

use crate::entry::*;

forward! {
    cudaStreamCreateWithFlags => cuStreamCreate(stream: *mut CUstream, flags: u32);
    cudaStreamCreateWithPriority => cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: c_int);
    cudaStreamDestroy => cuStreamDestroy_v2(stream: CUstream);
    cudaStreamQuery | cudaStreamQuery_ptsz => cuStreamQuery(stream: CUstream);
    cudaStreamSynchronize | cudaStreamSynchronize_ptsz => cuStreamSynchronize(stream: CUstream);
    cudaStreamGetFlags | cudaStreamGetFlags_ptsz => cuStreamGetFlags(stream: CUstream, flags: *mut u32);
    cudaStreamGetPriority | cudaStreamGetPriority_ptsz => cuStreamGetPriority(stream: CUstream, priority: *mut c_int);
    cudaStreamWaitEvent | cudaStreamWaitEvent_ptsz => cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cudaLaunchHostFunc | cudaLaunchHostFunc_ptsz => cuLaunchHostFunc(stream: CUstream, function: CUhostFn, user: *mut c_void);
    cudaStreamAddCallback | cudaStreamAddCallback_ptsz => cuStreamAddCallback(stream: CUstream, callback: CUstreamCallback, user: *mut c_void, flags: u32);
    cudaEventCreateWithFlags => cuEventCreate(event: *mut CUevent, flags: u32);
    cudaEventDestroy => cuEventDestroy_v2(event: CUevent);
    cudaEventRecord | cudaEventRecord_ptsz => cuEventRecord(event: CUevent, stream: CUstream);
    cudaEventQuery => cuEventQuery(event: CUevent);
    cudaEventSynchronize => cuEventSynchronize(event: CUevent);
    cudaEventElapsedTime | cudaEventElapsedTime_v2 => cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
}

exports! { in_context:
    fn cudaStreamCreate(stream: *mut CUstream) { cu::cuStreamCreate(stream, CU_STREAM_DEFAULT) }
    fn cudaEventCreate(event: *mut CUevent) { cu::cuEventCreate(event, CU_EVENT_DEFAULT) }

    fn cudaEventRecordWithFlags | cudaEventRecordWithFlags_ptsz(event: CUevent, stream: CUstream, flags: u32) {
        if flags == 0 { cu::cuEventRecord(event, stream) } else { cu::cuEventRecordWithFlags(event, stream, flags) }
    }

    fn cudaStreamGetDevice | cudaStreamGetDevice_ptsz(stream: CUstream, device: *mut CUdevice) {
        cu::cuCtxPushCurrent_v2(get(|context| cu::cuStreamGetCtx(stream, context))?)?;
        cu::cuCtxGetDevice(device).and(cu::cuCtxPopCurrent_v2(std::ptr::null_mut()))
    }
}
