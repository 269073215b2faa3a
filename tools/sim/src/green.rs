//! Green contexts: parts of a device's primary context, with streams of their own.
//!
//! Their share of the multiprocessors is not modelled, so a resource description is only a token.

use crate::context::Context;
use crate::entry::*;
use crate::stream::Role;
use crate::table::Handle;
use curail_sys::*;

entry_points! {
    fn cuDeviceGetDevResource(sim, device: CUdevice, resource: usize, _kind: u32) {
        sim.device(device).and(valid(resource != 0))
    }

    fn cuDevSmResourceSplitByCount(
        _sim, _parts: usize, groups: Out<u32>, whole: usize, _rest: usize, _flags: u32, _least: u32,
    ) {
        valid(whole != 0).and(put(groups, 1))
    }

    fn cuDevResourceGenerateDesc(_sim, description: Out<usize>, resources: usize, count: u32) {
        valid(resources != 0 && count > 0).and(put(description, 1))
    }

    fn cuGreenCtxCreate(sim, green: Out<Handle>, description: usize, device: CUdevice, flags: u32) {
        valid(green.is_some() && description != 0 && flags == 1)?;
        let device = sim.device(device)?;
        let (parent, id) = (sim.retain_primary(device), sim.new_id());
        put(green, sim.contexts.insert(Context { parent: Some(parent), id, ..Context::inactive(device) }))
    }

    fn cuGreenCtxDestroy(sim, green: Handle) {
        sim.parent_of_green(green)?;
        let device = sim.contexts[green].device as CUdevice;
        sim.contexts.remove(green);
        crate::context::release_primary(sim, device)
    }

    fn cuCtxFromGreenCtx(sim, context: Out<Handle>, green: Handle) {
        sim.parent_of_green(green).and(put(context, green))
    }

    fn cuGreenCtxStreamCreate(sim, stream: Out<Handle>, green: Handle, flags: u32, _priority: i32) {
        let parent = sim.parent_of_green(green)?;
        valid(stream.is_some() && flags == CU_STREAM_NON_BLOCKING)?;
        let handle = sim.add_stream(parent, Role::Created, false);
        sim.streams[handle].green = Some(green);
        put(stream, handle)
    }
}
