//! Contexts: their making, their end, and waits for all of their work.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use curail_analysis::trace::HostActivity;
use curail_sys::*;

use crate::call::Call;
use crate::cpu::guard;
use crate::cpu::protection::is_plain_memory;
use crate::lookup::{context_of, current_context};
use crate::model::memory::Allocation;
use crate::model::model;
use crate::model::streams::Context;
use crate::process::{SETTINGS, ask, driver};
use crate::{probing, recorder, timeline};

/// What a GPU without concurrent managed access says that it lacks.
const LACKING_ON_JETSON: [CUdevice_attribute; 4] = [
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST,
];

hooks! {
    cuDevicePrimaryCtxRetain => |call, it| it.forward(call).then(|| {
        add(call, *it.pctx, it.dev, true);
        primary_of(it.dev).map(|context| context.references.fetch_add(1, Relaxed))
    });
    cuCtxCreate_v2 | cuCtxCreate_v3 | cuCtxCreate_v4 => |call, it| {
        it.forward(call).then(|| add(call, *it.pctx, it.dev, false))
    };
    cuGreenCtxCreate => |call, it| it.forward(call).then(|| {
        primary_of(it.dev).inspect(|primary| primary.has_aliases.store(true, Relaxed))
    });
    cuCtxDestroy_v2 => |call, it| {
        let context = model().handles.contexts.get(&it.ctx.addr()).cloned();
        context.map(|context| end(&context, || it.forward(call)))
    };
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2 => |call, it| {
        primary_of(it.dev).map(|context| end(&context, || it.forward(call)))
    };
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 => |call, it| {
        let state = || ask(|active| driver().cuDevicePrimaryCtxGetState(it.dev, &mut 0, active));
        let last = primary_of(it.dev).filter(|context| context.references.fetch_sub(1, Relaxed) <= 1);
        last.map(|context| end(&context, || it.forward(call) && state() != Some(1)))
    };
    cuCtxSynchronize => |call, it| {
        current_context(call).map(|context| wait_for_all(call, |id| id == context.id, || it.forward(call)))
    };
    cuCtxSynchronize_v2 => |call, it| {
        let context = if it.ctx.is_null() { current_context(call) } else { context_of(call, it.ctx) };
        context.map(|context| wait_for_all(call, |id| id == context.id, || it.forward(call)))
    };
    cuDeviceGetAttribute => |call, it| {
        let is_hidden = SETTINGS.as_jetson && LACKING_ON_JETSON.contains(&it.attrib);
        (it.forward(call) && is_hidden).then(|| *it.pi = 0)
    };
}

fn add(call: &Call, raw: CUcontext, device: CUdevice, is_primary: bool) {
    if !model().handles.contexts.contains_key(&raw.addr()) {
        let context = Context::new(raw, device, is_primary, call.site().clone());
        model().handles.add_context(context);
    }
}

fn primary_of(device: CUdevice) -> Option<Arc<Context>> {
    model()
        .handles
        .contexts
        .values()
        .find(|context| context.is_primary && context.device == device)
        .cloned()
}

/// Runs a call that may end `context`, and that says whether it has.
fn end(context: &Context, call: impl FnOnce() -> bool) {
    probing::before_teardown(context);
    timeline::around_teardown(context, || {
        // Once its pinned memory is unmapped, those addresses may be anyone's.
        let is_its = |owned: &&Arc<Allocation>| {
            owned.context.as_ref().is_some_and(|own| own.id == context.id)
        };
        let owned: Vec<_> = model().memory.all().filter(is_its).cloned().collect();
        let guarded = || owned.iter().filter_map(|it| Some((it.own_pages(), it.protection?)));
        guarded().for_each(|(pages, _)| guard::forbid(&pages));
        model().compare_all_snapshots();
        let has_ended = recorder::around_teardown(context, call);
        if has_ended {
            model().close_context(context);
            super::module::forget_functions_of(context);
        } else {
            guarded()
                .filter(|(pages, _)| is_plain_memory(pages))
                .for_each(|(pages, protection)| guard::allow(&pages, protection));
        }
        has_ended
    });
}

/// Passes on a call that waits for all the work of the contexts that are `wanted`, by their ids.
pub(super) fn wait_for_all(
    call: &Call,
    wanted: impl Fn(u64) -> bool,
    forward: impl FnOnce() -> bool,
) -> bool {
    let (ops, start) = (model().unobserved(wanted), timeline::now());
    let has_waited = forward();
    timeline::note_call(call, HostActivity::Wait, start);
    has_waited.then(|| model().observe(&ops, None)).is_some()
}
