//! What safe code cannot say. Each program that must not compile has a twin that must, and that
//! differs only in the mistake, so that it fails for the right reason.

/// Makes the two documentation tests, over parameters of any of these names.
macro_rules! twins {
    (@source $($code:tt)*) => {
        concat!(
            "use curail::*;\n",
            "fn twin(context: &Context, stream: &Stream, event: &Event, kernel: &Kernel, ",
            "buffer: &Buffer, slot: Slot, capture: Capture) -> Result<()> {\n",
            stringify!($($code)*),
            "\nOk(()) }\n```",
        )
    };
    ($($name:ident: not { $($wrong:tt)* } but { $($right:tt)* })*) => {$(
        #[doc = concat!("```compile_fail\n", twins!(@source $($wrong)*))]
        #[doc = concat!("```no_run\n", twins!(@source $($right)*))]
        mod $name {}
    )*};
}

macro_rules! needs_unsafe {
    ($($name:ident: { $($call:tt)* })*) => {
        twins! { $($name: not { $($call)*?; } but { unsafe { $($call)* }?; })* }
    };
}

twins! {
    mapped_bytes_do_not_outlive_their_guard: not {
        let guard = buffer.map(Wait::FOREVER)?;
        let bytes: &[u8] = &guard;
        drop(guard);
        let _first = bytes[0];
    } but {
        let guard = buffer.map(Wait::FOREVER)?;
        let bytes: &[u8] = &guard;
        let _first = bytes[0];
        drop(guard);
    }

    a_map_for_reading_cannot_write: not {
        let mut guard = buffer.map(Wait::FOREVER)?;
        guard[0] = 1;
    } but {
        let mut guard = buffer.map_mut(Wait::FOREVER)?;
        guard[0] = 1;
    }

    a_map_for_writing_cannot_be_cloned: not {
        let guard = buffer.map_mut(Wait::FOREVER)?;
        let _second: MapGuardMut<u8> = guard.clone();
    } but {
        let guard = buffer.map_mut(Wait::FOREVER)?;
        let _moved: MapGuardMut<u8> = guard;
    }

    only_a_map_reaches_the_bytes: not {
        let _first = buffer[0];
    } but {
        let _first = buffer.map(Wait::FOREVER)?[0];
    }

    elements_are_plain_data: not {
        Buffer::<bool>::new(context, MemoryKind::Pinned, 1)?;
    } but {
        Buffer::<u8>::new(context, MemoryKind::Pinned, 1)?;
    }

    a_cast_gives_plain_data: not {
        buffer.cast::<&'static u8>()?;
    } but {
        buffer.cast::<u64>()?;
    }

    a_submitted_slot_is_gone: not {
        slot.submit(1)?;
        slot.upload(&[1])?;
    } but {
        slot.upload(&[1])?;
        slot.submit(1)?;
    }

    an_ended_capture_is_gone: not {
        capture.end()?;
        capture.end()?;
    } but {
        capture.end()?;
    }

    a_callback_borrows_nothing: not {
        let local = String::new();
        event.on_complete(|_| println!("{local}"))?;
    } but {
        let local = String::new();
        event.on_complete(move |_| println!("{local}"))?;
    }

    a_host_function_borrows_nothing: not {
        let local = String::new();
        stream.host_function(&[], |_| println!("{local}"))?;
    } but {
        let local = String::new();
        stream.host_function(&[], move |_| println!("{local}"))?;
    }

    a_release_hook_can_be_sent: not {
        let shared = std::rc::Rc::new(1);
        Buffer::opaque(context, 1, move || drop(shared))?;
    } but {
        let shared = std::sync::Arc::new(1);
        Buffer::opaque(context, 1, move || drop(shared))?;
    }
}

needs_unsafe! {
    a_launch: { stream.launch(kernel, LaunchConfig::linear(1), &[]) }
    a_scope: { stream.scope(&[], |_| ()) }
    the_manual_policy: { buffer.set_policy(Policy::Manual) }
    uninitialised_memory: { Buffer::<u8>::uninit(context, MemoryKind::Pinned, 1) }
    borrowed_memory: { Buffer::<u8>::borrow(context, 4096, 1, || ()) }
    registered_memory: { Buffer::register(context, std::ptr::null_mut::<u8>(), 1, || ()) }
    a_borrowed_stream: { Stream::borrow(context, std::ptr::null_mut()) }
    an_unrecorded_event: { Event::unrecorded(context) }
    loading_code: { Module::load(context, b"") }
}
