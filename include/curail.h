/* curail: streams, events and memory over the CUDA driver API, ordered by the bytes they touch.
 *
 * You declare which memory each piece of work reads and writes. The result is always the same as if
 * the calls had run one by one, in the order they were made, whatever streams and threads they use.
 *
 * This header is C99 and C++11, and needs no CUDA header. `make header` generates it from src/capi.
 *
 * Terms
 *   Two operations conflict if they touch the same byte and at least one of them writes it. A map
 *   gives the host access to a buffer (curail_map). A scope encloses work that you queue directly
 *   with CUDA or another library (curail_scope_begin). Staging memory is the pinned memory that
 *   uploads and downloads go through. A device is quiet when it has no unfinished work that curail
 *   knows of.
 *
 * Errors
 *   A call returns a curail_status, and curail_error_message() explains a failure. Outputs come
 *   last, and are written only on success. Pointers may be NULL only where that is stated.
 *
 * Handles
 *   You must destroy each handle that a call gives you, unless its comment says otherwise. Destroy
 *   handles in any order: an object stays alive while other objects, calls or queued work use it.
 *   Destroying NULL does nothing. Using a handle that is NULL, destroyed or of another type returns
 *   CURAIL_ERROR_INVALID_HANDLE. The _borrow functions wrap a driver handle that you already have,
 *   and the _get_raw functions return an object's driver handle. curail never destroys what it has
 *   borrowed.
 *
 * Structs
 *   A struct that begins with struct_size may gain fields in later versions. Zero the struct and
 *   set struct_size to its sizeof, even if the struct is only an output of the call. An option that
 *   is zero takes its default, and a NULL pointer to options selects all defaults. Reserved fields
 *   must be zero. Sizes and offsets are in bytes, and text is UTF-8. No call keeps a pointer to its
 *   arguments, except to borrowed memory and a callback's user_data.
 *
 * Blocking
 *   A call waits for the GPU only if its comment says that it blocks. Destroying does not block,
 *   except for OpenGL's memory, and for memory that was registered without a release hook. The first
 *   call that needs the driver loads it. Any call that queues work can be held up by a full driver
 *   queue, or by another thread's upload or download of the same bytes. If a buffer has a busy
 *   timeout, the call can also be held up by another thread's scope or map of that buffer.
 *
 *   If a call's timeout_ns runs out, the call returns CURAIL_ERROR_TIMEOUT. If timeout_ns is
 *   CURAIL_TRY, it returns CURAIL_ERROR_BUSY instead. In both cases the GPU work keeps running.
 *
 * Threads
 *   Any thread may use or destroy any handle, even while other threads are using it, and even from
 *   a static destructor. The exceptions are scopes and borrowed per-thread default streams, which
 *   belong to one thread. Only the calls that begin and end a scope change the thread's current
 *   context. If a process forks after CUDA has started, calls in the child return
 *   CURAIL_ERROR_FORKED, and releasing a handle there does nothing.
 *
 * Callbacks
 *   If the call that registers a callback succeeds, the callback runs exactly once, unless the
 *   process exits first. If that call fails, the callback never runs. A callback must return
 *   normally, and must not throw or longjmp.
 */

#ifndef CURAIL_H
#define CURAIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The version of this header. curail_version() gives the library's. */
#define CURAIL_VERSION_MAJOR 1
#define CURAIL_VERSION_MINOR 0
#define CURAIL_VERSION_PATCH 0
#define CURAIL_VERSION \
    (CURAIL_VERSION_MAJOR * 1000000 + CURAIL_VERSION_MINOR * 1000 + CURAIL_VERSION_PATCH)

/* As a timeout_ns: does not wait. */
#define CURAIL_TRY UINT64_C(0)
/* As a timeout_ns: waits for as long as it takes. */
#define CURAIL_FOREVER UINT64_MAX

/* What the handles of cuda.h and cuda_runtime.h point to, so that they pass without casts. */
struct CUctx_st;
struct CUstream_st;
struct CUevent_st;
struct CUmod_st;
struct CUfunc_st;
struct CUgraphExec_st;
struct CUgraph_st;
struct CUarray_st;

/** A bit in `curail_range.flags`, which makes the range cover its whole buffer. */
#define CURAIL_RANGE_WHOLE 1

/** Pass this as a `location`, in place of a device's ordinal, to mean host memory. */
#define CURAIL_HOST -1

/** The most bytes of metadata that a frame can have. */
#define CURAIL_MOST_METADATA 256

/** The outcome of a call. Later versions may add failures. */
enum curail_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** The call succeeded. */
    CURAIL_OK = 0,
    /**
     * A call with `CURAIL_TRY` would have had to wait, or the call conflicts with an open map or
     * scope.
     */
    CURAIL_ERROR_BUSY = 1,
    /** The wait's time ran out. The work goes on. */
    CURAIL_ERROR_TIMEOUT = 2,
    /** The pipeline or channel is closed, and has no more frames or slots to give. */
    CURAIL_ERROR_CLOSED = 3,
    /** An argument is out of range, or does not suit the call. */
    CURAIL_ERROR_INVALID_ARGUMENT = 4,
    /** A handle is NULL, destroyed or of another type. */
    CURAIL_ERROR_INVALID_HANDLE = 5,
    /** No working driver was found. */
    CURAIL_ERROR_NO_DRIVER = 6,
    /** There is no such GPU. */
    CURAIL_ERROR_NO_DEVICE = 7,
    /** Memory ran out, even after pending releases were reclaimed. */
    CURAIL_ERROR_OUT_OF_MEMORY = 8,
    /** The device or the driver lacks the feature. */
    CURAIL_ERROR_UNSUPPORTED = 9,
    /** The module's code is broken, or was not built for this GPU. */
    CURAIL_ERROR_INVALID_CODE = 10,
    /** No kernel, variable or driver function has that name. */
    CURAIL_ERROR_NOT_FOUND = 11,
    /** A file or another resource of the operating system failed. */
    CURAIL_ERROR_IO = 12,
    /** The objects belong to different contexts, or the context has other flags than those wanted. */
    CURAIL_ERROR_WRONG_CONTEXT = 13,
    /** The call is not allowed on this thread, or from this kind of callback. */
    CURAIL_ERROR_WRONG_THREAD = 14,
    /** The call cannot be part of a graph capture. */
    CURAIL_ERROR_CAPTURE = 15,
    /** A kernel faulted. The context cannot be used again. */
    CURAIL_ERROR_FATAL = 16,
    /** The context was reset or destroyed by its other users. */
    CURAIL_ERROR_CONTEXT_LOST = 17,
    /** The process was forked after the driver had started. */
    CURAIL_ERROR_FORKED = 18,
    /** The driver gave an error that fits no other kind. */
    CURAIL_ERROR_DRIVER = 19,
    /** The call ran into a bug in curail, and returned instead of crashing. */
    CURAIL_ERROR_PANIC = 20,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_status curail_status;
#else
typedef uint32_t curail_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** How a thread waits. */
enum curail_wait_mode
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** Spins for half a millisecond, and then sleeps between polls. */
    CURAIL_WAIT_DEFAULT = 0,
    /** Spins throughout: the lowest latency, at the cost of a core. */
    CURAIL_WAIT_SPIN = 1,
    /** Sleeps from the start. */
    CURAIL_WAIT_SLEEP = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_wait_mode curail_wait_mode;
#else
typedef uint32_t curail_wait_mode;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** The kind of memory that a buffer or an address is in. */
enum curail_memory_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** On the GPU. It cannot be mapped. */
    CURAIL_MEMORY_DEVICE = 0,
    /** Page-locked on the host, where copies and kernels reach it. */
    CURAIL_MEMORY_PINNED = 1,
    /**
     * Pinned memory that the CPU does not cache. It is fast to write sequentially, and very slow
     * to read.
     */
    CURAIL_MEMORY_WRITE_COMBINED = 2,
    /** Unified memory: it has one address for the host and the GPU, and the driver migrates it. */
    CURAIL_MEMORY_MANAGED = 3,
    /** No memory at all: the buffer only orders work. See `curail_buffer_create_opaque`. */
    CURAIL_MEMORY_OPAQUE = 4,
    /**
     * Pageable memory, or any address that the driver does not know. Only `curail_inspect_pointer`
     * reports this kind.
     */
    CURAIL_MEMORY_ORDINARY = 5,
    /**
     * A CUDA array: device memory that is laid out for textures, and has no address. See
     * `curail_buffer_create_array`.
     */
    CURAIL_MEMORY_ARRAY = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_memory_kind curail_memory_kind;
#else
typedef uint32_t curail_memory_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** What a piece of work does to some bytes. */
enum curail_access
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** The work only reads the bytes. Several readers can run concurrently. */
    CURAIL_READ = 1,
    /** Writes them, and may read them too. */
    CURAIL_WRITE = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_access curail_access;
#else
typedef uint32_t curail_access;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * How you will use a buffer that the host maps. curail picks the kind of memory that suits this
 * use on the device, and `curail_buffer_get_info` reports which kind it picked.
 */
enum curail_purpose
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** No purpose is given, so the options' `kind` is used. */
    CURAIL_PURPOSE_NONE = 0,
    /**
     * The host writes the buffer, which is then copied to the GPU. curail picks pinned memory, or
     * managed memory if the CPU does not cache pinned memory.
     */
    CURAIL_PURPOSE_UPLOAD = 1,
    /**
     * Results are copied into the buffer, and the host reads them. curail picks the same memory as
     * for `CURAIL_PURPOSE_UPLOAD`.
     */
    CURAIL_PURPOSE_READBACK = 2,
    /**
     * The host and kernels both work on the buffer in place. curail picks managed memory, or
     * pinned memory if the device has no managed memory.
     */
    CURAIL_PURPOSE_SHARED = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_purpose curail_purpose;
#else
typedef uint32_t curail_purpose;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Who orders the work on a buffer. */
enum curail_policy
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * curail inserts the stream waits and managed-memory attachments that are needed, and no
     * others.
     */
    CURAIL_POLICY_AUTOMATIC = 0,
    /**
     * You order the work. curail inserts no waits or attachments, and a map does not wait. The
     * race check (`curail_check_start`) reports missing waits. It is still safe to destroy the
     * buffer while work on it is in flight.
     */
    CURAIL_POLICY_MANUAL = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_policy curail_policy;
#else
typedef uint32_t curail_policy;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** The type of each number in a texel. */
enum curail_channel
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** None is given. */
    CURAIL_CHANNEL_NONE = 0,
    /** `uint8_t`. */
    CURAIL_CHANNEL_U8 = 1,
    /** `uint16_t`. */
    CURAIL_CHANNEL_U16 = 2,
    /** `uint32_t`. */
    CURAIL_CHANNEL_U32 = 3,
    /** `int8_t`. */
    CURAIL_CHANNEL_I8 = 4,
    /** `int16_t`. */
    CURAIL_CHANNEL_I16 = 5,
    /** `int32_t`. */
    CURAIL_CHANNEL_I32 = 6,
    /** Half precision. */
    CURAIL_CHANNEL_F16 = 7,
    /** `float`. */
    CURAIL_CHANNEL_F32 = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_channel curail_channel;
#else
typedef uint32_t curail_channel;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** What a texture gives for coordinates outside it. */
enum curail_addressing
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** The nearest texel. */
    CURAIL_ADDRESSING_CLAMP = 0,
    /** Zero. */
    CURAIL_ADDRESSING_BORDER = 1,
    /** The texture repeats. It needs normalized coordinates. */
    CURAIL_ADDRESSING_WRAP = 2,
    /** The texture repeats, mirrored each time. It needs normalized coordinates. */
    CURAIL_ADDRESSING_MIRROR = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_addressing curail_addressing;
#else
typedef uint32_t curail_addressing;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * How the CPU writes the pinned staging memory during an upload of 64 MiB or more. Which method
 * is faster depends on the machine.
 */
enum curail_upload_method
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Uploads of 256 MiB or more, and `curail_process`, time both methods and use the faster one.
     * Uploads under 256 MiB use non-temporal stores.
     */
    CURAIL_UPLOAD_AUTOMATIC = 0,
    /**
     * Uses non-temporal stores, which bypass the CPU's cache. This method takes the least CPU time,
     * but each byte crosses the memory bus three times.
     */
    CURAIL_UPLOAD_STREAMING = 1,
    /**
     * Uses ordinary stores, so that the GPU can read the staging memory out of a large CPU cache. An
     * upload from memory or from a file still uses non-temporal stores for its last chunks, up to
     * 32 MiB.
     */
    CURAIL_UPLOAD_CACHED = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_upload_method curail_upload_method;
#else
typedef uint32_t curail_upload_method;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Who may touch managed memory on a device without concurrent managed access. */
enum curail_attachment
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** Only the host. */
    CURAIL_ATTACH_HOST = 1,
    /** The stream that attaches it, and the host while that stream is idle. */
    CURAIL_ATTACH_STREAM = 2,
    /** Every stream, and the host while the whole device is idle. */
    CURAIL_ATTACH_GLOBAL = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_attachment curail_attachment;
#else
typedef uint32_t curail_attachment;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** A hint about how managed memory will be used, as for `cuMemAdvise`. */
enum curail_advice
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** The memory is mostly read, so each processor that reads it may keep a copy. */
    CURAIL_ADVICE_READ_MOSTLY = 1,
    /** Undoes `CURAIL_ADVICE_READ_MOSTLY`. */
    CURAIL_ADVICE_UNSET_READ_MOSTLY = 2,
    /** The memory should stay at `location`. */
    CURAIL_ADVICE_PREFERRED_LOCATION = 3,
    /** Undoes `CURAIL_ADVICE_PREFERRED_LOCATION`. */
    CURAIL_ADVICE_UNSET_PREFERRED_LOCATION = 4,
    /** The memory should always be accessible from `location` without a page fault. */
    CURAIL_ADVICE_ACCESSED_BY = 5,
    /** Undoes `CURAIL_ADVICE_ACCESSED_BY` for `location`. */
    CURAIL_ADVICE_UNSET_ACCESSED_BY = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_advice curail_advice;
#else
typedef uint32_t curail_advice;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** What an argument of a launch is. */
enum curail_arg_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** A pointer parameter. The kernel receives the device address of `memory.range`. */
    CURAIL_ARG_POINTER = 1,
    /**
     * A parameter that is passed by value: the `size` bytes at `value`, which are copied at the
     * launch. If those bytes hold an address within a live buffer, as a struct with a pointer
     * does, curail assumes that the kernel writes all of that buffer. To declare only a read, or
     * only a part of the buffer, add a `CURAIL_ARG_INDIRECT` argument for the buffer. curail then
     * uses that declaration instead.
     */
    CURAIL_ARG_VALUE = 2,
    /**
     * Not a kernel parameter. It only declares `memory` that the kernel accesses in another way:
     * through a table of pointers, through a struct, or as a variable of its module.
     */
    CURAIL_ARG_INDIRECT = 3,
    /** The texture object of the `curail_texture` in `value`. */
    CURAIL_ARG_TEXTURE = 4,
    /**
     * The surface object of the `curail_surface` in `value`. `memory.access` says whether the
     * kernel writes the surface, and `memory.range` is ignored.
     */
    CURAIL_ARG_SURFACE = 5,
    /**
     * Like `CURAIL_ARG_VALUE`, but curail does not search the bytes for addresses. If they point
     * to memory, you must order the work on that memory yourself, and keep the memory alive.
     */
    CURAIL_ARG_UNORDERED = 6,
    /**
     * Not a kernel parameter. It says that the kernel also uses memory which the launch does not
     * declare. On an out-of-order stream, the launch then starts after all earlier work and ends
     * before any later work starts, as it would on an ordinary stream.
     */
    CURAIL_ARG_UNDECLARED = 7,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_arg_kind curail_arg_kind;
#else
typedef uint32_t curail_arg_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Which of DLPack's two structs a tensor is. */
enum curail_dlpack_form
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** A `DLManagedTensorVersioned`. In Python, its capsule is named "dltensor_versioned". */
    CURAIL_DLPACK_VERSIONED = 1,
    /**
     * The older `DLManagedTensor`, which has no read-only flag, so exporting a read-only tensor in
     * this form fails. In Python, its capsule is named "dltensor".
     */
    CURAIL_DLPACK_UNVERSIONED = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_dlpack_form curail_dlpack_form;
#else
typedef uint32_t curail_dlpack_form;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** What kind of handle some memory was exported as. */
enum curail_memory_handle_type
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** Vulkan's `OPAQUE_FD`. */
    CURAIL_MEMORY_HANDLE_OPAQUE_FD = 1,
    /** A Linux dma-buf. Only some devices import these, and only as linear memory. */
    CURAIL_MEMORY_HANDLE_DMA_BUF = 2,
    /** Vulkan's `OPAQUE_WIN32`. */
    CURAIL_MEMORY_HANDLE_OPAQUE_WIN32 = 3,
    /** Vulkan's `OPAQUE_WIN32_KMT`. */
    CURAIL_MEMORY_HANDLE_OPAQUE_WIN32_KMT = 4,
    /** The shared handle of an `ID3D12Heap`. */
    CURAIL_MEMORY_HANDLE_D3D12_HEAP = 5,
    /** The shared handle of an `ID3D12Resource`. */
    CURAIL_MEMORY_HANDLE_D3D12_RESOURCE = 6,
    /** The shared NT handle of an `ID3D11Resource`. */
    CURAIL_MEMORY_HANDLE_D3D11_RESOURCE = 7,
    /** The older, global shared handle of an `ID3D11Resource`. */
    CURAIL_MEMORY_HANDLE_D3D11_RESOURCE_KMT = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_memory_handle_type curail_memory_handle_type;
#else
typedef uint32_t curail_memory_handle_type;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * What kind of handle a semaphore was exported as. It must be right, because the driver cannot tell
 * a binary semaphore from a timeline.
 */
enum curail_semaphore_handle_type
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** A binary semaphore of Vulkan's, as an `OPAQUE_FD`. */
    CURAIL_SEMAPHORE_BINARY_FD = 1,
    /** A timeline semaphore of Vulkan's, as an `OPAQUE_FD`. It needs CUDA 11.2. */
    CURAIL_SEMAPHORE_TIMELINE_FD = 2,
    /** A binary semaphore of Vulkan's, as an `OPAQUE_WIN32`. */
    CURAIL_SEMAPHORE_BINARY_WIN32 = 3,
    /** A binary semaphore of Vulkan's, as an `OPAQUE_WIN32_KMT`. */
    CURAIL_SEMAPHORE_BINARY_WIN32_KMT = 4,
    /** A timeline semaphore of Vulkan's, as an `OPAQUE_WIN32`. It needs CUDA 11.2. */
    CURAIL_SEMAPHORE_TIMELINE_WIN32 = 5,
    /** The shared handle of an `ID3D12Fence`, which is a timeline. */
    CURAIL_SEMAPHORE_D3D12_FENCE = 6,
    /** The shared handle of an `ID3D11Fence`, which is a timeline. */
    CURAIL_SEMAPHORE_D3D11_FENCE = 7,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_semaphore_handle_type curail_semaphore_handle_type;
#else
typedef uint32_t curail_semaphore_handle_type;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Which frames a subscriber gets. */
enum curail_delivery
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Every frame, in order. If the subscriber falls a whole ring of slots behind, the publisher
     * waits for it.
     */
    CURAIL_DELIVER_EVERY = 0,
    /**
     * Only the newest frame. The publisher never waits for this subscriber, and the frame's
     * `missed` says how many frames were skipped.
     */
    CURAIL_DELIVER_LATEST = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_delivery curail_delivery;
#else
typedef uint32_t curail_delivery;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * A block of memory. curail tracks the work that reads and writes it, and orders that work
 * automatically. Calls refer to its bytes with a `curail_range`.
 */
typedef struct curail_buffer curail_buffer;

/**
 * A stream capture: it records the calls made on some streams into a CUDA graph, instead of
 * running them.
 *
 * Copies, fills, launches, scopes and events can be captured, and the waits between them become
 * the graph's edges. Uploads, downloads, host functions and prefetches return
 * `CURAIL_ERROR_CAPTURE`. So do maps and allocations on the thread that began the capture. The
 * capture stays usable after such an error.
 */
typedef struct curail_capture curail_capture;

/**
 * A driver context, with the memory pools and staging memory that curail keeps in it.
 *
 * All handles to the same driver context share those pools and that staging memory.
 */
typedef struct curail_context curail_context;

/**
 * Marks a point in a stream's work. Unlike a CUDA event, it is recorded only once: each call to
 * `curail_event_record` makes a new event.
 */
typedef struct curail_event curail_event;

/**
 * Memory that another API has allocated, and that it and CUDA take turns to use. It starts as the
 * other API's. Work on its buffers is refused, except between `curail_acquire` and
 * `curail_release`.
 */
typedef struct curail_external_memory curail_external_memory;

/**
 * Another API's semaphore, for `curail_acquire` to wait for and `curail_release` to signal. Its
 * signals happen in the order of the calls, even if they are on different streams. So do the waits
 * of a binary semaphore.
 */
typedef struct curail_external_semaphore curail_external_semaphore;

/** Captured work, ready to replay. It keeps its buffers, textures and kernels alive. */
typedef struct curail_graph curail_graph;

/** A kernel, ready to launch. Its default label (see `curail_set_label`) is the kernel's name. */
typedef struct curail_kernel curail_kernel;

/** Loaded GPU code. */
typedef struct curail_module curail_module;

/** A download from `curail_download_later`, which you can wait for by itself. */
typedef struct curail_pending_download curail_pending_download;

/**
 * A fixed ring of slots that overlaps the upload, the processing and the download of frames.
 *
 * Acquire a slot, upload a frame to it, queue work on its buffers, and submit it. The same thread
 * or another then receives the results, in the order that the slots were acquired. In steady state
 * the pipeline allocates nothing.
 */
typedef struct curail_pipeline curail_pipeline;

/**
 * The sending end of a channel, which is a ring of slots in device memory. It passes frames to
 * subscribers in other processes without copying them, and you need no events to synchronize the
 * two sides.
 */
typedef struct curail_publisher curail_publisher;

/**
 * A section of one thread's code in which you call CUDA or other libraries directly, while a
 * context is current. See `curail_scope_begin`.
 *
 * Scopes nest, and each must end on the thread that began it.
 */
typedef struct curail_scope curail_scope;

/**
 * A queue of GPU work.
 *
 * Work on different streams can run concurrently. If two operations conflict, they run in the
 * order of their calls.
 */
typedef struct curail_stream curail_stream;

/** Gets frames from a publisher in another process on the same GPU. */
typedef struct curail_subscriber curail_subscriber;

/**
 * A surface object, through which kernels read and write a CUDA array. It keeps the array alive.
 * Pass it to a launch with `curail_in_surface` or `curail_out_surface`.
 */
typedef struct curail_surface curail_surface;

/**
 * A texture object, through which kernels sample a buffer. It keeps the buffer alive. Pass it to a
 * launch with `curail_in_texture`.
 */
typedef struct curail_texture curail_texture;

/** The driver that is loaded. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The path of the driver's library file. The string is never freed. */
    const char *path;
    /** The newest CUDA version that it supports, as 1000 * major + 10 * minor. */
    int version;
    /** Whether the driver is curail's simulator. Timings on the simulator mean nothing. */
    bool is_simulator;
} curail_driver_info;

/** The facts about a GPU that decide how it is best used. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The product name. */
    char name[256];
    /** Device memory in bytes. */
    size_t total_memory;
    /** The driver's `CUdevice`. */
    int raw;
    /** The major part of the compute capability. */
    uint32_t capability_major;
    /** The minor part of the compute capability. */
    uint32_t capability_minor;
    /** The number of multiprocessors. */
    uint32_t multiprocessors;
    /**
     * The number of copy engines. With only one, uploads and downloads cannot overlap each
     * other.
     */
    uint32_t copy_engines;
    /** The `CU_CTX_*` flags of the primary context. */
    uint32_t primary_flags;
    /** Whether something in this process has started the primary context. */
    bool primary_active;
    /** Whether the GPU shares the CPU's memory, as on Jetson. */
    bool integrated;
    /** Whether managed memory can be allocated. */
    bool managed_memory;
    /** Whether the CPU may touch managed memory while kernels run, without attaching it. */
    bool concurrent_managed_access;
    /**
     * Whether CPU atomics and GPU atomics on the same host memory are atomic with respect to each
     * other.
     */
    bool host_atomics;
    /** Whether existing host memory can be registered. */
    bool host_registration;
    /** Whether the driver has stream-ordered pools for this device. */
    bool memory_pools;
    /** Whether the CPU caches pinned memory. It does not on Tegra before Xavier. */
    bool pinned_memory_cached;
    /** The UUID, which is the same as Vulkan's `deviceUUID` and OpenGL's `GL_DEVICE_UUID_EXT`. */
    uint8_t uuid[16];
} curail_device_info;

/** How to open a context. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * `CU_CTX_*` flags. If this is zero, a primary context keeps the flags that it already has.
     * FFmpeg can share the primary context only if the flags are exactly
     * `CU_CTX_SCHED_BLOCKING_SYNC`.
     */
    uint32_t flags;
    /**
     * If nonzero, `curail_context_primary` requires the context to have exactly `flags`, even if
     * `flags` is zero. Use it to ask for a primary context with no flags. Nonzero `flags` are
     * always required, and the other functions ignore this field.
     */
    uint32_t require_flags;
} curail_context_options;

/** Which context a handle stands for. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The ordinal of its GPU. */
    int device;
    /** Whether it is that device's primary context. */
    bool is_primary;
    /**
     * Nonzero if curail's own copy kernels are loaded. They are missing if the driver cannot
     * compile PTX. Everything still works without them, but batches are slower, and so are fills
     * with wide values. The driver then also blocks in a copy between two pinned buffers, and in a
     * copy of managed memory whose preferred location is the host.
     */
    uint32_t has_copy_kernels;
} curail_context_info;

/**
 * Statistics of one of a context's memory pools. Sizes are in bytes, and count each allocation at
 * its rounded-up size.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Held by live buffers. */
    size_t in_use;
    /**
     * Memory of destroyed buffers that is waiting for its work to finish, or for the device to
     * become quiet. For the pinned pool, this also counts staging memory and registered memory
     * that is waiting to be freed or unpinned.
     */
    size_t pending;
    /**
     * Memory that is kept for reuse. Any amount above `cap` is waiting to be freed. Memory whose
     * IPC handle was given out is counted too, although it is never reused.
     */
    size_t cached;
    /** How much may stay cached. */
    size_t cap;
    /** Allocations that the pool served by itself. */
    uint64_t hits;
    /** Allocations that went to the driver. */
    uint64_t misses;
    /**
     * Whether the driver frees this kind of memory in stream order. If so, the pool can return
     * memory to the driver while kernels are running.
     */
    bool stream_ordered;
    /**
     * How many frees are currently deferred because they would block in the driver. For the device
     * pool, this also counts modules that are waiting to be unloaded.
     */
    size_t deferred_frees;
} curail_pool_stats;

/**
 * Statistics of a context's staging memory, which is the pinned memory that uploads and downloads
 * go through. Sizes are in bytes.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The size of the staging memory that is allocated now. */
    size_t held;
    /** The most staging memory that the context will allocate. */
    size_t limit;
    /** The bytes transferred through staging memory so far. */
    uint64_t staged;
    /**
     * The bytes transferred without staging, for example because the host memory was already
     * pinned.
     */
    uint64_t direct;
    /**
     * The part of `staged` that went through the driver's own pageable copy, because no pinned
     * memory was available.
     */
    uint64_t unpinned;
} curail_staging_stats;

/** How to make a stream. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * As in CUDA, lower numbers run first: 0 is normal, and -1 more urgent. The driver clamps
     * it to `curail_context_get_priority_range`.
     */
    int priority;
    /**
     * If nonzero, the stream synchronizes with the legacy default stream, like a CUDA stream
     * without `cudaStreamNonBlocking`.
     */
    uint32_t blocking;
    /**
     * If nonzero, the stream is out of order: its operations run side by side, unless they use the
     * same bytes and one of them writes. You can pass it wherever a stream is expected. It spreads
     * the work over several CUDA streams, according to the memory that each operation reads and
     * writes. As long as each operation declares all the memory that it uses, the results are the
     * same as if the calls ran one by one.
     *
     * An operation that may touch memory which curail does not track is a barrier: it starts after
     * all of the stream's earlier work, and ends before any later work starts. These are barriers:
     *
     * - A launch that has a `curail_unordered` value, or a pointer to memory that is in no buffer.
     * - A launch that has `curail_undeclared()` among its arguments.
     * - A launch or a scope that declares no write.
     * - Work on a `__device__` or `__constant__` variable, except a launch that only reads it.
     * - Work on a buffer under the manual policy.
     * - A host function, a snapshot, an explicit attachment of managed memory, and recording a
     *   timed event.
     * - The replay of a graph that has any of those.
     *
     * If you keep creating buffers and destroying them while their work is still queued on such a
     * stream, `curail_buffer_create` waits for the GPU to catch up.
     */
    uint32_t out_of_order;
    /** Must be zero. */
    uint32_t reserved;
} curail_stream_options;

/**
 * A range of bytes in a buffer. Make one with `curail_whole` or `curail_part`. Work on disjoint
 * ranges can run concurrently.
 */
typedef struct {
    /** The buffer. */
    curail_buffer *buffer;
    /** The first byte. */
    size_t offset;
    /** The number of bytes. */
    size_t size;
    /**
     * Either zero or `CURAIL_RANGE_WHOLE`. With `CURAIL_RANGE_WHOLE`, `offset` and `size` must be
     * zero. Other bits are reserved.
     */
    uint64_t flags;
} curail_range;

/**
 * Declares that some work reads or writes a range. Make one with `curail_reads` or
 * `curail_writes`.
 */
typedef struct {
    /** The bytes. */
    curail_range range;
    /** What is done to them. */
    curail_access access;
    /** Zero. */
    uint32_t reserved;
} curail_use;

/**
 * A callback that receives the status of some work. If the work failed, the callback can get the
 * error's text from `curail_error_message`.
 */
typedef void (*curail_callback)(curail_status status, void *user_data);

/** What to allocate. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Device memory by default. Leave it zero if you give a purpose. */
    curail_memory_kind kind;
    /** Lets curail pick the kind. */
    curail_purpose purpose;
    /** If nonzero, the bytes start as zero. Otherwise they are uninitialized. */
    uint32_t zeroed;
    /**
     * If nonzero, curail handles this managed memory as it would on a device without concurrent
     * managed access, such as a Jetson. Use it to test that case on any GPU. The environment
     * variable `CURAIL_FORCE_ATTACH=1` does the same for every buffer.
     */
    uint32_t force_attach;
    /**
     * If nonzero, the buffer is device memory that `curail_buffer_export` can share with another
     * process, on Linux. Such memory is not pooled, and is allocated in multiples of the
     * allocation granularity, which is 2 MiB on most devices.
     */
    uint32_t shareable;
    /** Zero. */
    uint32_t reserved;
} curail_buffer_options;

/**
 * Called when curail has finished with something that it borrowed: the handle has been destroyed,
 * and the last use has finished. The hook may be NULL.
 *
 * The hook runs on one of curail's threads, with the context current. It may call CUDA and curail,
 * but must not make a call that waits.
 */
typedef void (*curail_release_hook)(void *user_data);

/** Where a buffer is. Its addresses are valid while it lives. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** In bytes. */
    size_t size;
    /**
     * The buffer's device address. Declare any work that uses this address with
     * `curail_scope_begin`.
     */
    void *device_pointer;
    /**
     * The buffer's host address, or NULL if it has none. Access the memory only while it is
     * mapped, or in a host function that declares it in its `uses`.
     */
    void *host_pointer;
    /** The kind of memory. */
    curail_memory_kind kind;
    /** The bytes from one row to the next, if it is pitched or an array, and otherwise zero. */
    size_t pitch;
    /** The driver's `CUarray`, if it is an array, and otherwise NULL. */
    struct CUarray_st *array;
} curail_buffer_info;

/**
 * The format of a texel. All zeros mean "the CUDA array's own format", and are allowed only for an
 * array that already exists.
 */
typedef struct {
    /** The type of each number. */
    curail_channel channel;
    /** How many numbers there are: 1, 2 or 4. */
    uint32_t channels;
} curail_format;

/**
 * The CUDA array to allocate. Its sizes are in texels. Leave the unused dimensions zero: a 2D
 * array has a `depth` of zero, for example.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The format of the texels. It is required. */
    curail_format format;
    /** The number of texels in a row. It is required. */
    size_t width;
    /** The rows of a 2D or 3D array. */
    size_t height;
    /** The slices of a 3D array. */
    size_t depth;
    /**
     * If nonzero, the array is a layered 1D or 2D array with this many layers. A 3D copy treats
     * each layer as a slice.
     */
    size_t layers;
    /** If nonzero, the texels start as zero. Otherwise they are uninitialized. */
    uint32_t zeroed;
    /** Zero. */
    uint32_t reserved;
} curail_array_options;

/**
 * How to make a texture. By default, coordinates are in texels, and a fetch returns the nearest
 * texel without converting it.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The format of the texels. It is required, unless the buffer is a CUDA array. */
    curail_format format;
    /**
     * The width of a row in bytes. Set it to read linear memory, such as a decoder's surface, as a
     * 2D image. For a pitched buffer, the default is the buffer's own width. Leave it zero for a
     * CUDA array.
     */
    size_t width;
    /** The image's rows. By default, as many as the range holds. */
    size_t rows;
    /**
     * The image's pitch. The default is the buffer's own pitch for a pitched buffer, and `width`
     * for any other.
     */
    size_t pitch;
    /** The addressing mode in x, y and z, for coordinates outside the texture. */
    curail_addressing addressing[3];
    /**
     * If nonzero, a fetch interpolates linearly between neighbouring texels. The texels must be
     * floats, or `normalized_values` must be set.
     */
    uint32_t linear_filter;
    /** Not zero: coordinates run from 0 to 1. */
    uint32_t normalized_coordinates;
    /**
     * If nonzero, 8-bit and 16-bit integers are read as floats: from 0 to 1 if they are unsigned,
     * and from -1 to 1 if they are signed.
     */
    uint32_t normalized_values;
} curail_texture_options;

/**
 * The shape of a 2D copy, in bytes. The first row starts at the first byte of the source and of
 * the target.
 *
 * If a pitch is zero, a pitched buffer or a CUDA array uses its own pitch, and any other memory
 * uses `width`.
 */
typedef struct {
    /** The length of a row. */
    size_t width;
    /** The number of rows. */
    size_t rows;
    /** The distance from one of the target's rows to the next. */
    size_t target_pitch;
    /** The distance from one of the source's rows to the next. */
    size_t source_pitch;
    /** Zero. */
    uint64_t reserved;
} curail_rect;

/**
 * The shape of a 3D copy, in bytes: a number of slices, each of which is a rectangle.
 *
 * If a slice pitch is zero, a CUDA array uses its own slice pitch, and any other memory uses the
 * row pitch times `rect.rows`.
 */
typedef struct {
    /** The shape of each slice. */
    curail_rect rect;
    /** The number of slices. */
    size_t slices;
    /** The distance from one of the target's slices to the next. */
    size_t target_slice_pitch;
    /** The distance from one of the source's slices to the next. */
    size_t source_slice_pitch;
    /** Zero. */
    uint64_t reserved;
} curail_volume;

/** One upload of a batch. */
typedef struct {
    /** Where the bytes go. */
    curail_range target;
    /** Pageable memory. */
    const void *source;
    /** The size of `source`, which must equal the size of `target`. */
    size_t size;
    /** Zero. */
    uint64_t reserved;
} curail_upload_item;

/** One download of a batch. */
typedef struct {
    /** Pageable memory. */
    void *target;
    /** The size of `target`, which must equal the size of `source`. */
    size_t size;
    /** Where the bytes come from. */
    curail_range source;
    /** Zero. */
    uint64_t reserved;
} curail_download_item;

/** One copy of a batch. */
typedef struct {
    /** Where the bytes go. */
    curail_range target;
    /** Where the bytes come from. It must have the same size as `target`. */
    curail_range source;
    /** Zero. */
    uint64_t reserved;
} curail_copy_item;

/** A range of a buffer, and the part of a file that it is read from or written to. */
typedef struct {
    /** The buffer's bytes. */
    curail_range range;
    /** The offset in the file of the range's first byte. It needs no alignment. */
    uint64_t offset;
    /** Zero. */
    uint64_t reserved;
} curail_file_item;

/** A mapped range of a buffer, which the host may access until `curail_unmap`. */
typedef struct {
    /** The first byte. */
    void *data;
    /** The number of bytes. */
    size_t size;
    /** Identifies the map. */
    void *token;
    /** For later versions. */
    uint64_t reserved;
} curail_view;

/**
 * The callback of `curail_map_async`. It receives the view, and must call `curail_unmap` on it. After a
 * failure the view is all zero, and `curail_error_message` has the text.
 */
typedef void (*curail_view_callback)(curail_status status, curail_view view, void *user_data);

/** The shape of a launch. `curail_linear` makes a simple one. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The number of blocks in x, y and z, each at least 1. */
    uint32_t grid[3];
    /** The number of threads of a block in x, y and z, each at least 1. */
    uint32_t block[3];
    /** Dynamic shared memory for each block. */
    uint32_t shared_bytes;
    /** Zero. */
    uint32_t reserved;
    /**
     * The size of a thread block cluster in x, y and z, in blocks. It must divide `grid`, and
     * needs compute capability 9.0. If all three are zero, the kernel's own cluster size applies,
     * if it has one. Otherwise a zero counts as 1, so `{2, 0, 0}` means `{2, 1, 1}`.
     */
    uint32_t cluster[3];
    /**
     * If nonzero, this is a cooperative launch: all blocks run at once, so they can wait for each
     * other. The grid may have at most the `blocks` that `curail_kernel_get_occupancy` reports.
     */
    uint32_t cooperative;
} curail_launch_config;

/** One argument of a launch, from `curail_in`, `curail_out`, `CURAIL_VALUE` or their like. */
typedef struct {
    /** The kind of argument, which decides which of the other fields are used. */
    curail_arg_kind kind;
    /** Zero. */
    uint32_t reserved;
    /** The bytes that the kernel touches, and how. */
    curail_use memory;
    /** A pointer to the argument's value, or the handle of a texture or a surface. */
    const void *value;
    /** The size of a value. */
    size_t size;
} curail_arg;

/** How well a launch's blocks fit the device. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * How many blocks can be resident on one multiprocessor. It is zero if the kernel cannot run
     * with this block size and this much shared memory.
     */
    uint32_t blocks_per_multiprocessor;
    /**
     * How many blocks can be resident on the whole device, taking the launch's cluster size into
     * account. This is the largest grid for a cooperative launch.
     */
    uint32_t blocks;
    /**
     * The number of threads per block that gives the highest occupancy, for the same
     * `shared_bytes`.
     */
    uint32_t best_block_size;
} curail_occupancy;

/** How to make a pipeline. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * The number of slots, up to 1024. The default of 3 overlaps upload, work and download; more
     * absorb jitter, and add latency.
     */
    size_t depth;
} curail_pipeline_options;

/**
 * A slot that holds one frame in a pipeline. It is valid until you submit or cancel it. The
 * pipeline owns the stream and the buffers, and destroys them when it is destroyed.
 */
typedef struct {
    /**
     * A stream for the frame's work. All slots have the same one, and you may use any other stream
     * instead.
     */
    curail_stream *stream;
    /** The device buffer that the frame is uploaded to. */
    curail_buffer *input;
    /** The device buffer that the result is downloaded from. */
    curail_buffer *output;
    /** The slot's index in the ring. Use it to look up your own per-slot state. */
    size_t index;
    /** Identifies this use of the slot. */
    void *token;
    /** For later versions. */
    uint64_t reserved;
} curail_slot;

/** One plane of a frame. */
typedef struct {
    /** The plane's pageable memory. */
    const void *source;
    /** The size of that memory. */
    size_t size;
    /** The offset in the slot's input buffer at which the plane's first row is written. */
    size_t offset;
    /** The shape of the plane. If `target_pitch` is zero, the rows are written without padding. */
    curail_rect rect;
    /** Zero. */
    uint64_t reserved;
} curail_plane;

/**
 * The part of the input that `curail_process` currently has on the GPU. curail owns this struct
 * and its handles, which are valid until the work function returns. Later versions may add fields.
 */
typedef struct {
    /** The struct's size in this version of the library. */
    size_t struct_size;
    /** The stream for the chunk's work. */
    curail_stream *stream;
    /** A device buffer that holds exactly the chunk's items. */
    curail_buffer *input;
    /** The device buffer into which the work must write the results of all of the chunk's items. */
    curail_buffer *output;
    /** The index of the chunk's first item in the whole input. */
    size_t first;
    /** The number of items in the chunk. */
    size_t count;
} curail_chunk;

/**
 * Queues the work on one chunk, and returns `CURAIL_OK`. Any other status stops `curail_process`,
 * which then fails.
 */
typedef curail_status (*curail_chunk_function)(const curail_chunk *chunk, void *user_data);

/** Where a tensor's elements are in a range of a buffer, and how the tensor may be used. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * The `DLDataTypeCode` of the elements: 0 for a signed integer, 1 for an unsigned integer, 2
     * for an IEEE floating-point number, and so on.
     */
    uint8_t type_code;
    /** The bits in each number. */
    uint8_t bits;
    /** The numbers in each element. Zero counts as 1. */
    uint16_t lanes;
    /** How many entries of `shape` and `strides` are used. */
    uint32_t dimensions;
    /** The number of elements along each dimension. */
    int64_t shape[64];
    /**
     * The distance between neighbours along each dimension, in elements. It may be zero or
     * negative.
     */
    int64_t strides[64];
    /** The bytes from the range's start to the element whose indices are all zero. */
    size_t offset;
    /**
     * If this is zero, `strides` is ignored, and the tensor is contiguous in row-major order. An
     * import always gives the strides.
     */
    uint32_t has_strides;
    /** If nonzero, the consumer must not write the tensor. */
    uint32_t read_only;
    /**
     * If nonzero, the tensor is described as device memory even though it is pinned or managed.
     * PyTorch and JAX need this to run kernels on such memory.
     */
    uint32_t as_device_memory;
    /**
     * For an export, nonzero makes three promises about the stream that you export on. First, the
     * stream still exists when the tensor is deleted. Second, no other thread is starting a capture
     * of it at that moment. Third, all of the consumer's work on the tensor is on that stream, or
     * that stream is made to wait for the work before the deletion. PyTorch and CuPy keep the third
     * promise while you stay on one stream, but JAX does not. `curail_tensor_export` says what you gain.
     */
    uint32_t single_stream;
} curail_tensor_layout;

/**
 * Describes exported memory as the other API made it. The driver checks little of this. By
 * default, all of the memory is one linear buffer.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The type of `handle`. It is required. */
    curail_memory_handle_type handle_type;
    /**
     * Nonzero if Vulkan allocated the memory for one buffer or image, with
     * `VkMemoryDedicatedAllocateInfo`.
     */
    uint32_t dedicated;
    /** The file descriptor, or on Windows the `HANDLE`. */
    ptrdiff_t handle;
    /** The size of the whole allocation, such as Vulkan's `allocationSize`. It is required. */
    size_t size;
    /** Where the buffer or the image starts in the allocation. */
    size_t offset;
    /** The size of a linear buffer. If this is zero, the buffer runs to the allocation's end. */
    size_t length;
    /**
     * If this is given, the memory holds an image with optimal tiling, and its buffer is a CUDA
     * array. The next four fields are then its size, as in `curail_array_options`.
     */
    curail_format format;
    /** The number of texels in a row of the image. */
    size_t width;
    /** The rows of a 2D or 3D image. */
    size_t height;
    /** The slices of a 3D image. */
    size_t depth;
    /** The layers of a layered image. */
    size_t layers;
    /** How many mip levels the image has. Zero counts as 1. The buffer is over level 0. */
    uint32_t mip_levels;
    /** Nonzero if the other API made the image usable as a colour attachment, or render target. */
    uint32_t color_attachment;
    /** Zero. */
    uint64_t reserved;
} curail_memory_import;

/**
 * Identifies a range of one process's device memory to another process. It is plain data, so you
 * can send it by any means.
 */
typedef struct {
    /**
     * The `cudaIpcMemHandle_t`. It refers to the whole driver allocation that contains the
     * range.
     */
    uint8_t bytes[64];
    /** The offset of the range in that allocation. */
    size_t offset;
    /** The size of the range. */
    size_t size;
    /** Zero. */
    uint64_t reserved;
} curail_ipc_handle;

/** How to make a publisher. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * The number of slots, from 2 to 64. The default is 4. Subscribers that use
     * `CURAIL_DELIVER_LATEST` can together hold all but two of the slots. If the channel has only
     * two slots, they can hold one. So add a slot for each frame that they keep at once.
     */
    size_t slots;
    /**
     * The file mode of the Unix socket. By default only the publisher's own user may connect. 0660
     * also admits the socket's group, and 0666 admits every user. A subscriber that runs as
     * another user must pass the publisher's user id to `curail_subscriber_connect_to_user`. Every
     * admitted process can read all of the slots, and could map them for writing.
     */
    uint32_t permissions;
    /** Zero. */
    uint32_t reserved;
} curail_publisher_options;

/** A frame that a subscriber has received. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * A read-only buffer with the frame, which is completely written. You may destroy the buffer
     * at any time: its slot returns to the publisher once your work on the buffer has finished.
     * The buffer stays valid after the subscriber or the publisher has gone.
     */
    curail_buffer *buffer;
    /** The number of bytes. */
    size_t size;
    /** The frame's sequence number: how many frames the publisher had published before this one. */
    uint64_t number;
    /** How many frames were skipped between the subscriber's previous frame and this one. */
    uint64_t missed;
    /** The timestamp that was passed to `curail_publisher_publish`. */
    uint64_t timestamp;
    /** How many bytes of `metadata` the publisher gave. */
    size_t metadata_size;
    /** The publisher's metadata, padded with zeros. */
    uint8_t metadata[CURAIL_MOST_METADATA];
} curail_frame;

/** Who owns a raw stream. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Its context. */
    struct CUctx_st *context;
    /** The ordinal of its GPU. */
    int device;
    /** Whether `context` is that device's primary context. */
    bool is_primary;
} curail_stream_info;

/**
 * What the driver knows about an address. For pageable memory, `kind` is `CURAIL_MEMORY_ORDINARY`,
 * `device` is -1, and the other results are zero.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Where its allocation starts. */
    void *start;
    /** The size of its allocation. */
    size_t size;
    /**
     * The context that allocated or registered the memory. It is NULL for memory from a
     * stream-ordered pool, which every context on the device can access.
     */
    struct CUctx_st *context;
    /** Device, pinned, managed or pageable. */
    curail_memory_kind kind;
    /** The ordinal of the owner's GPU. */
    int device;
    /** Whether `context` is that device's primary context. */
    bool is_primary;
} curail_pointer_info;

/**
 * A data race: two conflicting accesses with nothing to order them. Strings that do not fit are
 * truncated.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * How often these two calls have raced so far. If there is no race to report, this field and
     * all of the fields below are zero.
     */
    uint64_t count;
    /** The first byte that both touched. */
    size_t offset;
    /** The number of bytes that both touched. */
    size_t size;
    /** The label of the buffer. */
    char buffer[256];
    /** Names both operations, their streams and call sites, and the wait that is missing. */
    char text[4096];
} curail_race;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The version of the loaded library, encoded like `CURAIL_VERSION`. That macro is the version of
 * the header.
 */
uint32_t curail_version(void);

/**
 * The name of a status, such as "CURAIL_ERROR_BUSY", or "unknown status". The string is never
 * freed.
 */
const char *curail_status_name(curail_status status);

/**
 * Describes this thread's last failure: the operation, the object, the cause and a remedy.
 *
 * The result is never NULL. The string is valid until this thread makes another call that returns
 * a status, or until the thread ends. A successful call does not clear the message.
 */
const char *curail_error_message(void);

/** The driver's `CUresult` in this thread's last failure, or 0 if the driver had no part in it. */
uint32_t curail_error_driver_code(void);

/** Describes the driver. Creates no context. */
curail_status curail_driver_get_info(curail_driver_info *info);

/**
 * Looks up a function of the loaded driver by its exact name, such as "cuMemAlloc_v2".
 *
 * The address stays valid until the process ends. Returns `CURAIL_ERROR_NOT_FOUND` if the driver
 * has no such function.
 */
curail_status curail_driver_get_symbol(const char *name, void **address);

/** The number of GPUs. Creates no context. */
curail_status curail_device_count(int *count);

/** Describes the GPU with this ordinal, counted from 0. Creates no context. */
curail_status curail_device_get_info(int device, curail_device_info *info);

/**
 * Finds the device whose UUID is the 16 bytes at `uuid`. Use it to find the GPU that Vulkan or
 * OpenGL has chosen, because each API numbers the GPUs in its own way. Creates no context.
 */
curail_status curail_device_find(const uint8_t *uuid, int *device);

/** Reads any `CU_DEVICE_ATTRIBUTE_*`. Creates no context. */
curail_status curail_device_get_attribute(int device, uint32_t attribute, int *value);

/**
 * Opens a device's primary context: the one that the runtime API and most libraries use.
 *
 * The first time that a context is opened, the call blocks while the driver starts the context and
 * loads curail's copy kernels. Loading them waits for running kernels to finish.
 *
 * Returns `CURAIL_ERROR_WRONG_CONTEXT` if the context is already active with other flags than the
 * options ask for. The error message lists both sets of flags.
 */
curail_status curail_context_primary(int device,
                                     const curail_context_options *options,
                                     curail_context **context);

/**
 * Creates a new context that is separate from the primary context. Blocks while the driver starts
 * it.
 *
 * You rarely want this: kernels of two contexts never run concurrently, and each context costs
 * hundreds of megabytes.
 */
curail_status curail_context_separate(int device,
                                      const curail_context_options *options,
                                      curail_context **context);

/**
 * Opens a live context that someone else owns. curail never destroys it. Blocks as
 * `curail_context_primary` does.
 *
 * If `raw` is a primary context, curail retains it. Any other context must outlive everything that
 * curail has created in it, so call `curail_context_close` before you destroy that context. A
 * green context, from `cuCtxFromGreenCtx`, shares buffers and kernels with the primary context.
 */
curail_status curail_context_borrow(struct CUctx_st *raw, curail_context **context);

/**
 * Releases the handle. curail releases the context in the background, after the last object in it
 * is gone.
 *
 * In a borrowed context that is not a primary context, cached memory stays allocated until you
 * call `curail_context_close`, or until the owner destroys the context.
 */
curail_status curail_context_destroy(curail_context *context);

/**
 * Releases the handle, and blocks until everything that curail created in the context has been
 * freed.
 *
 * Call this before you destroy a borrowed context or reset the device. The call times out if other
 * objects keep the context alive, or if work on destroyed buffers is still in flight. The handle
 * is released even after a timeout.
 */
curail_status curail_context_close(curail_context *context, uint64_t timeout_ns);

/** The driver's `CUcontext`, valid while the context lives. Do not destroy it. */
curail_status curail_context_get_raw(curail_context *context, struct CUctx_st **raw);

/** Says which context this is. */
curail_status curail_context_get_info(curail_context *context, curail_context_info *info);

/** The priorities that streams can have. The most urgent, `greatest`, is the lowest number. */
curail_status curail_context_get_priority_range(curail_context *context, int *least, int *greatest);

/**
 * Lets the kernels and fills of `context` use the device buffers of `peer`, which is on another
 * GPU. Access is enabled in that direction only, and lasts while both contexts are open. Copies
 * work without peer access.
 *
 * The call may block until running kernels finish. Returns `CURAIL_ERROR_UNSUPPORTED` if the
 * device of `context` cannot access the device of `peer`. The error message names both devices.
 */
curail_status curail_context_enable_peer_access(curail_context *context, curail_context *peer);

/**
 * Blocks until all work queued in the context so far has finished, including other libraries'
 * work. Before CUDA 12.5, the timeout applies only to work that curail knows of, and the wait for
 * other work has no limit.
 *
 * If curail can see an open stream capture in the context, the call returns
 * `CURAIL_ERROR_CAPTURE`, and that capture stays valid. curail sees the captures of its own
 * streams, of borrowed streams, and of streams that were created without `cudaStreamNonBlocking`.
 * If curail sees no capture, the call goes ahead. Like `cudaDeviceSynchronize`, it then
 * invalidates any capture on a non-blocking stream that you have not borrowed.
 */
curail_status curail_context_synchronize(curail_context *context,
                                         uint64_t timeout_ns,
                                         curail_wait_mode mode);

/**
 * Asks the driver whether the context still works. Never waits for GPU work.
 *
 * Returns `CURAIL_ERROR_FATAL` after a fault, and the error message describes the first fault.
 * Returns `CURAIL_ERROR_CONTEXT_LOST` after a reset.
 */
curail_status curail_context_check_health(curail_context *context);

/**
 * Removes the oldest error from the context's queue of background errors, such as the failure of a
 * deferred free.
 *
 * `error` receives that error's status, or `CURAIL_OK` if the queue is empty.
 * `curail_error_message` then returns the error's text. No other call ever reports these errors.
 * The queue holds 64 errors, and drops new ones while it is full.
 */
curail_status curail_context_take_error(curail_context *context, curail_status *error);

/**
 * Returns all cached memory and staging memory to the driver, and carries out any deferred frees.
 *
 * Blocks until running kernels finish. The driver stalls other threads' launches meanwhile.
 */
curail_status curail_context_trim(curail_context *context);

/** The state of the pool for one kind of memory. */
curail_status curail_context_get_pool_stats(curail_context *context,
                                            curail_memory_kind kind,
                                            curail_pool_stats *stats);

/**
 * Sets how many bytes of released memory the pool for `kind` keeps for reuse.
 *
 * The default is a sixteenth of the device's memory, and at most 1 GiB. Memory above the cap is
 * freed only when the device is quiet, unless the pool's `curail_pool_stats` say that it is
 * `stream_ordered`.
 */
curail_status curail_context_set_pool_cap(curail_context *context,
                                          curail_memory_kind kind,
                                          size_t size);

/** How much staging memory the context holds, and what it has moved. */
curail_status curail_context_get_staging_stats(curail_context *context,
                                               curail_staging_stats *stats);

/**
 * Sets the most pinned memory that the context allocates for staging. `size` is from 16 MiB to 4
 * GiB, and is rounded down to a multiple of 8 MiB. The default is 64 MiB.
 */
curail_status curail_context_set_staging_limit(curail_context *context, size_t size);

/**
 * Makes a stream, which is non-blocking by default. If the context's pool of streams has an idle
 * one, that stream is reused.
 */
curail_status curail_stream_create(curail_context *context,
                                   const curail_stream_options *options,
                                   curail_stream **stream);

/**
 * Wraps a stream that someone else owns. The stream must stay alive until the handle is destroyed.
 *
 * NULL and `CU_STREAM_LEGACY` mean the legacy default stream. `CU_STREAM_PER_THREAD` means the
 * calling thread's default stream, and only that thread may use the handle. Returns
 * `CURAIL_ERROR_WRONG_CONTEXT` if the stream belongs to another context, and the error message
 * names both contexts. A green context's stream may be borrowed with the primary context as
 * `context`.
 *
 * While the stream's owner is capturing it into a graph, launches, copies, fills and scopes are
 * captured into that graph, provided that all of their buffers are under the manual policy. The
 * graph keeps those buffers alive, and you must order the graph's launches yourself. All other
 * work returns `CURAIL_ERROR_CAPTURE` during that capture.
 */
curail_status curail_stream_borrow(curail_context *context,
                                   struct CUstream_st *raw,
                                   curail_stream **stream);

/** Releases the handle, and lets the stream's work finish. */
curail_status curail_stream_destroy(curail_stream *stream);

/**
 * The driver's `CUstream`, which is a `cudaStream_t` too, valid until `stream` is destroyed.
 *
 * Before you queue work on it, declare that work's memory with `curail_scope_begin`.
 *
 * For an out-of-order stream, call this inside each scope. It then gives the CUDA stream that was
 * chosen for that scope, which you must not use after the scope. If you call it outside a scope,
 * curail cannot tell what you queue on the raw stream, or when. After such a call, the stream
 * runs all of its work in order.
 */
curail_status curail_stream_get_raw(curail_stream *stream, struct CUstream_st **raw);

/**
 * Says whether the stream's operations can overlap each other. That is so if it was created with
 * `out_of_order`, and `curail_stream_get_raw` has not been called outside a scope.
 */
curail_status curail_stream_is_out_of_order(curail_stream *stream, bool *out_of_order);

/** Makes later work on `stream` wait for `event`, which may be of another context. */
curail_status curail_stream_wait_event(curail_stream *stream, curail_event *event);

/** Makes later work on `stream` wait for all that is queued on `other` so far. */
curail_status curail_stream_wait_stream(curail_stream *stream, curail_stream *other);

/** Says whether the stream is idle. */
curail_status curail_stream_query(curail_stream *stream, bool *done);

/**
 * Blocks until all that is queued on the stream so far, by anyone, is done. That includes the
 * downloads of `curail_download_later`.
 */
curail_status curail_stream_synchronize(curail_stream *stream,
                                        uint64_t timeout_ns,
                                        curail_wait_mode mode);

/**
 * Queues a host function, like `cudaLaunchHostFunc`. `function` runs after the work queued on the
 * stream so far, and after all earlier work that conflicts with `uses`. Later work on the stream
 * waits until `function` returns. If the context faults first, `function` is called with the
 * error.
 *
 * `function` must not wait for GPU work, and must not call CUDA or curail, except for
 * `curail_error_message` and similar functions. While it runs, it may delay the host functions of
 * other streams.
 *
 * To call CUDA or curail, use `curail_event_on_complete` instead. Its callback delays no stream,
 * although it must not wait either.
 */
curail_status curail_host_function(curail_stream *stream,
                                   const curail_use *uses,
                                   size_t count,
                                   curail_callback function,
                                   void *user_data);

/** Makes an event that completes when all work queued on `stream` so far has finished. */
curail_status curail_event_record(curail_stream *stream, curail_event **event);

/**
 * Like `curail_event_record`, but the event has timing enabled, for `curail_event_elapsed`. Timing
 * costs the GPU a little time.
 */
curail_status curail_event_record_timed(curail_stream *stream, curail_event **event);

/**
 * Makes an event with timing enabled, for another library to record, such as TensorRT's
 * input-consumed event. Until the event has been recorded, every wait for it succeeds at once.
 */
curail_status curail_event_create_unrecorded(curail_context *context, curail_event **event);

/** Wraps someone else's event, which must outlive the handle and its callbacks. */
curail_status curail_event_borrow(curail_context *context,
                                  struct CUevent_st *raw,
                                  curail_event **event);

/** Releases the handle. Waits and callbacks that use the event go on. */
curail_status curail_event_destroy(curail_event *event);

/**
 * The driver's `CUevent`, which is a `cudaEvent_t` too, valid while the handle lives.
 *
 * You may wait for the raw event. Do not record it, unless it came from
 * `curail_event_create_unrecorded`.
 */
curail_status curail_event_get_raw(curail_event *event, struct CUevent_st **raw);

/** Says whether the event has completed. */
curail_status curail_event_query(curail_event *event, bool *done);

/** Blocks until the event has completed. */
curail_status curail_event_synchronize(curail_event *event,
                                       uint64_t timeout_ns,
                                       curail_wait_mode mode);

/**
 * The GPU's time from one timed event to another, or zero if `start` came later.
 *
 * Gives `CURAIL_ERROR_BUSY` unless both have completed.
 */
curail_status curail_event_elapsed(curail_event *start, curail_event *end, uint64_t *elapsed_ns);

/**
 * Calls `function` once the event has completed or failed.
 *
 * These callbacks run one at a time, on one of curail's threads. A callback may call curail, but
 * must not make a call that waits.
 */
curail_status curail_event_on_complete(curail_event *event,
                                       curail_callback function,
                                       void *user_data);

/**
 * Makes a file descriptor that becomes readable once the event has completed or failed, for
 * `poll` or an event loop. `curail_event_query` then gives the status.
 *
 * Close it at any time. Gives `CURAIL_ERROR_UNSUPPORTED` except on Linux.
 */
curail_status curail_event_create_descriptor(curail_event *event, int *descriptor);

/**
 * Allocates `size` bytes, from the context's pool if possible. They are not zeroed by default.
 *
 * Blocks if memory has run out: the call then waits for the work on destroyed buffers, and frees
 * the memory that the pools have cached. It can also block for two other reasons:
 *
 * - curail delays freeing memory until the GPU is idle. If too much has built up, this call frees
 *   it before the pool grows, which waits for running kernels.
 * - A destroyed buffer keeps its memory until its work has finished. If many of this thread's
 *   buffers are waiting like that for an out-of-order stream, the call waits until one can be
 *   reused, instead of growing the pool. "Many" means at least 16 MiB, and six times the size of the
 *   largest of them. If none finishes for 2 seconds, the limit doubles, so that the
 *   wait cannot deadlock.
 */
curail_status curail_buffer_create(curail_context *context,
                                   size_t size,
                                   const curail_buffer_options *options,
                                   curail_buffer **buffer);

/**
 * Allocates `rows` rows of `width` bytes, and pads each row to the alignment that textures and
 * fast 2D copies need. `pitch` receives the number of bytes from one row to the next. The buffer
 * remembers its pitch, so you need not pass it to 2D copies or textures. In other respects this is
 * like `curail_buffer_create`.
 */
curail_status curail_buffer_create_pitched(curail_context *context,
                                           size_t width,
                                           size_t rows,
                                           const curail_buffer_options *options,
                                           size_t *pitch,
                                           curail_buffer **buffer);

/**
 * Makes a buffer that has no memory, and stands for some other resource, such as a TensorRT
 * execution context. Declare reads and writes of the buffer to order the work on that resource.
 *
 * `parts` acts as the buffer's size, and each part is ordered separately, like a byte. For
 * example, `curail_part(buffer, 1, 1)` is the second part. A buffer with zero parts orders
 * nothing.
 */
curail_status curail_buffer_create_opaque(curail_context *context,
                                          size_t parts,
                                          curail_release_hook release,
                                          void *user_data,
                                          curail_buffer **buffer);

/**
 * Wraps `size` bytes of device, pinned or managed memory that someone else owns, such as a
 * decoder's surface or a PyTorch tensor. If `size` is zero, `pointer` may be anything, even NULL.
 *
 * The memory must stay valid until `release` is called. Until then, declare every access to the
 * memory, through this buffer or another buffer over it. Work on all buffers over the same bytes
 * is ordered together, even after some of those buffers have been destroyed. So a plug-in can
 * borrow its arguments again in every call. If `pointer` is within one of curail's own buffers,
 * the new buffer keeps that memory alive.
 *
 * On a device without concurrent managed access, such as a Jetson, someone else's managed memory
 * must be borrowed as a whole allocation. curail attaches the memory globally again when it has
 * finished with it.
 */
curail_status curail_buffer_borrow(curail_context *context,
                                   void *pointer,
                                   size_t size,
                                   curail_release_hook release,
                                   void *user_data,
                                   curail_buffer **buffer);

/**
 * Wraps a `__device__` or `__constant__` variable of `size` bytes, at an address from
 * `cudaGetSymbolAddress`. Its module must stay loaded while the buffer is in use.
 *
 * All buffers over one variable are ordered against each other.
 */
curail_status curail_buffer_borrow_variable(curail_context *context,
                                            void *pointer,
                                            size_t size,
                                            curail_buffer **buffer);

/**
 * Pins `size` bytes of pageable memory, like `cudaHostRegister`, and wraps them as
 * `curail_buffer_borrow` does. If the pages are read-only, so is the buffer. The device must have
 * `host_registration` in its `curail_device_info`.
 *
 * Blocks while the driver pins the pages. The call may first have to unpin the memory of destroyed
 * buffers, and then it also waits for running kernels. That happens if such memory overlaps these
 * bytes, or if too much memory is waiting to be unpinned.
 *
 * Do not free the memory until it has been unpinned. Unpinning waits for running kernels, and
 * stalls every thread meanwhile. If you pass a `release` hook, curail defers the unpinning until
 * the device is quiet or `curail_context_trim` is called, and then calls the hook. If `release` is
 * NULL, `curail_buffer_destroy` blocks until the memory is unpinned. Pass a hook if a graph, a
 * texture, a map or another borrowed buffer may outlive this handle, since each of those keeps the
 * memory pinned.
 */
curail_status curail_buffer_register(curail_context *context,
                                     void *pointer,
                                     size_t size,
                                     curail_release_hook release,
                                     void *user_data,
                                     curail_buffer **buffer);

/**
 * Releases the handle, even if work on the buffer is still in flight. The memory is reused only
 * after that work has finished, all maps of the buffer have ended, and all tensors that were exported
 * from it have been deleted.
 *
 * This call blocks only for two kinds of buffer, and only if they have no release hook. A buffer
 * from `curail_buffer_register` blocks until its work has finished and its memory has been
 * unpinned. Such a buffer, or one that borrows managed memory on a Jetson, may also have had a
 * tensor exported from it and deleted. If curail has not yet waited for that tensor's consumer,
 * the call blocks until all the work in the context has finished: see `curail_tensor_export`.
 */
curail_status curail_buffer_destroy(curail_buffer *buffer);

/** The buffer's size, kind, pitch and addresses. */
curail_status curail_buffer_get_info(curail_buffer *buffer, curail_buffer_info *info);

/**
 * Chooses whether you or curail order the work on a buffer. If the buffer was created with
 * `zeroed`, the call blocks until the zeroing has finished.
 *
 * curail never orders work that was queued under the manual policy, even after you switch back to
 * the automatic policy.
 */
curail_status curail_buffer_set_policy(curail_buffer *buffer, curail_policy policy);

/**
 * Sets how long a call waits when it conflicts with another thread's open scope or map on this
 * buffer, so that threads can take turns. With the default, which is `CURAIL_TRY`, such a call
 * returns `CURAIL_ERROR_BUSY` at once.
 *
 * If the time runs out, the call returns `CURAIL_ERROR_TIMEOUT`, and has done nothing. If the
 * scope or map was begun by the calling thread itself, the call returns
 * `CURAIL_ERROR_WRONG_THREAD` instead of waiting. `curail_map` also stops waiting when its own
 * `timeout_ns` runs out.
 */
curail_status curail_buffer_set_busy_timeout(curail_buffer *buffer, uint64_t timeout_ns);

/**
 * Blocks until the work queued so far that conflicts with `access` has finished. With
 * `CURAIL_READ` the call waits for the work that writes the range, and with `CURAIL_WRITE` it
 * waits for all work on the range. It waits even if the buffer is under the manual policy.
 *
 * If an open scope conflicts with `access`, the call returns `CURAIL_ERROR_BUSY` at once, whatever
 * `timeout_ns` is. To make it wait instead, see `curail_buffer_set_busy_timeout`.
 */
curail_status curail_range_synchronize(curail_range range,
                                       curail_access access,
                                       uint64_t timeout_ns,
                                       curail_wait_mode mode);

/**
 * Allocates a CUDA array, which kernels access through a texture or a surface. Blocks as
 * `curail_buffer_create` does.
 *
 * The array is a buffer whose bytes are its texels, row by row and slice by slice. You can fill,
 * copy, upload and download its ranges like those of any other buffer, but only in whole texels,
 * and not in the `_batch` calls. Arrays are not pooled. A destroyed array is freed when the device
 * is quiet.
 */
curail_status curail_buffer_create_array(curail_context *context,
                                         const curail_array_options *shape,
                                         curail_buffer **buffer);

/**
 * Wraps a CUDA array that someone else owns in `context`, such as a decoder's
 * surface. `raw` may also be a `cudaArray_t`. The array's format must match `expected`. The rules
 * of `curail_buffer_borrow` apply.
 */
curail_status curail_buffer_borrow_array(curail_context *context,
                                         struct CUarray_st *raw,
                                         curail_format expected,
                                         curail_release_hook release,
                                         void *user_data,
                                         curail_buffer **buffer);

/**
 * Makes a texture over the range `over`. If the buffer is a CUDA array, the range must cover all
 * of it. If the buffer is pitched, or the options give a width, the texture is a 2D image.
 * Otherwise it is a 1D texture for `tex1Dfetch`.
 *
 * The call fails if the range is too small or misaligned, or if the device cannot sample this
 * format as the options ask. The error message names the cause.
 */
curail_status curail_texture_create(curail_range over,
                                    const curail_texture_options *options,
                                    curail_texture **texture);

/**
 * Wraps a texture object that someone else owns, which must stay alive while it is in use. A
 * launch that takes the texture is ordered as a read of `over`.
 */
curail_status curail_texture_borrow(curail_range over,
                                    unsigned long long raw,
                                    curail_texture **texture);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_texture_destroy(curail_texture *texture);

/**
 * The driver's handle, which is a `cudaTextureObject_t` too. To use it in a scope, declare the
 * texture's buffer in the scope's `uses`, and keep the texture until the scope has ended. If the
 * scope is captured, keep the texture for as long as the graph lives.
 */
curail_status curail_texture_get_raw(curail_texture *texture, unsigned long long *raw);

/** Makes a surface over all of an array. */
curail_status curail_surface_create(curail_range over, curail_surface **surface);

/**
 * Wraps a surface object that someone else owns, which must stay alive while it is in use. A
 * launch that takes the surface is ordered as an access to `over`.
 */
curail_status curail_surface_borrow(curail_range over,
                                    unsigned long long raw,
                                    curail_surface **surface);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_surface_destroy(curail_surface *surface);

/**
 * The driver's handle, which is a `cudaSurfaceObject_t` too. To use it in a scope, declare the
 * surface's buffer in the scope's `uses`, and keep the surface until the scope has ended. If the
 * scope is captured, keep the surface for as long as the graph lives.
 */
curail_status curail_surface_get_raw(curail_surface *surface, unsigned long long *raw);

/**
 * Copies `size` bytes of pageable memory from `source` to `target`, in stream order. `target` must
 * have the same size.
 *
 * When the call returns, `source` has been read and the whole copy is queued. Blocks while staging
 * memory is full. If `source` is already pinned and has 64 KiB or more, the upload skips staging,
 * and the call instead blocks until the copy has finished.
 */
curail_status curail_upload(curail_stream *stream,
                            curail_range target,
                            const void *source,
                            size_t size);

/**
 * Copies `source` to the `size` bytes of pageable memory at `target`, in stream order. `source`
 * must have the same size. Blocks until the data is in `target`.
 */
curail_status curail_download(curail_stream *stream,
                              void *target,
                              size_t size,
                              curail_range source);

/**
 * Copies `source` to `target`. The two ranges must have the same size, and must not overlap. They
 * may be in any kinds of memory, and on different devices.
 */
curail_status curail_copy(curail_stream *stream, curail_range target, curail_range source);

/**
 * Copies whatever `source` holds when the stream reaches this copy. Use it to watch the progress
 * of a long kernel. The copy does not wait for earlier work that writes `source`, and later work
 * that writes `source` does not wait for the copy. `target` is ordered as usual.
 *
 * A map for writing is the exception. Mapping `source` for writing waits for the snapshot, and
 * this call returns `CURAIL_ERROR_BUSY` while `source` is mapped for writing.
 */
curail_status curail_snapshot(curail_stream *stream, curail_range target, curail_range source);

/**
 * Fills `target` with copies of the `size` bytes at `value`. The size of `target` must be a
 * multiple of `size`, and `size` can be at most 256.
 */
curail_status curail_fill(curail_stream *stream,
                          curail_range target,
                          const void *value,
                          size_t size);

/**
 * Uploads rows, which must fit in `target` and in the `size` bytes at `source`. Blocks as
 * `curail_upload` does.
 */
curail_status curail_upload_2d(curail_stream *stream,
                               curail_range target,
                               const void *source,
                               size_t size,
                               const curail_rect *rect);

/**
 * Downloads rows, which must fit in `source` and in the `size` bytes at `target`. The bytes
 * between the target's rows are left unchanged. Blocks until the data is in `target`.
 */
curail_status curail_download_2d(curail_stream *stream,
                                 void *target,
                                 size_t size,
                                 curail_range source,
                                 const curail_rect *rect);

/**
 * Copies rows, which must fit in both ranges. In other respects this is like `curail_copy`.
 *
 * All 2D calls are ordered by the rows that they touch. A gap between rows also counts as touched
 * if it is narrower than 512 bytes and narrower than a row, because curail treats such a gap as
 * padding. For example, with a width of 1,000 and a pitch of 1,024, the gaps count as touched.
 * With the same width and a pitch of 2,000, they do not.
 */
curail_status curail_copy_2d(curail_stream *stream,
                             curail_range target,
                             curail_range source,
                             const curail_rect *rect);

/** Uploads slices of rows. Otherwise as `curail_upload_2d`. */
curail_status curail_upload_3d(curail_stream *stream,
                               curail_range target,
                               const void *source,
                               size_t size,
                               const curail_volume *volume);

/** Downloads slices of rows. Otherwise as `curail_download_2d`. */
curail_status curail_download_3d(curail_stream *stream,
                                 void *target,
                                 size_t size,
                                 curail_range source,
                                 const curail_volume *volume);

/**
 * Copies slices of rows. In other respects this is like `curail_copy_2d`.
 *
 * If any 3D call has more than 1,024 slices with gaps, curail orders it as if it also touched
 * every byte in those gaps.
 */
curail_status curail_copy_3d(curail_stream *stream,
                             curail_range target,
                             curail_range source,
                             const curail_volume *volume);

/**
 * Makes many uploads, much faster than one by one. Blocks as `curail_upload` does.
 *
 * If two targets overlap, nothing is copied.
 */
curail_status curail_upload_batch(curail_stream *stream,
                                  const curail_upload_item *items,
                                  size_t count);

/**
 * Makes many downloads, much faster than one by one. Blocks until all the data is in the targets.
 *
 * If two targets overlap, nothing is copied.
 */
curail_status curail_download_batch(curail_stream *stream,
                                    const curail_download_item *items,
                                    size_t count);

/**
 * Queues many copies in one call. The list of copies goes to the GPU through staging memory, so
 * the call blocks only while staging memory is full.
 *
 * If a target overlaps another target or any source, nothing is copied.
 */
curail_status curail_copy_batch(curail_stream *stream, const curail_copy_item *items, size_t count);

/**
 * Reads each item's range from the file at `path`. Blocks until the file has been read, and also
 * whenever `curail_upload` would. The only extra memory that it uses is staging memory.
 *
 * If the file is too short, or two ranges overlap, nothing is copied. If a read fails midway, the
 * ranges are left partly written. The message of a `CURAIL_ERROR_IO` names the file.
 */
curail_status curail_upload_file(curail_stream *stream,
                                 const char *path,
                                 const curail_file_item *items,
                                 size_t count);

/**
 * Writes each item's range to the file at `path`. The file is created if it is missing, and its
 * other bytes stay as they are. Blocks until the operating system has all the data, but does not
 * wait for the data to reach the disk.
 *
 * If two items overlap in the file, nothing is written. If a write fails midway, as on a full
 * disk, the file is left partly written. The message of a `CURAIL_ERROR_IO` names the file.
 */
curail_status curail_download_file(curail_stream *stream,
                                   const char *path,
                                   const curail_file_item *items,
                                   size_t count);

/**
 * Maps a range, so that the host can read or write it. Blocks until earlier work that conflicts
 * with `access` has finished, and does not wait for any other work. Device memory cannot be
 * mapped.
 *
 * Until the view is unmapped, work and maps that conflict with it get `CURAIL_ERROR_BUSY`.
 * Likewise, this call returns `CURAIL_ERROR_BUSY` at once if it conflicts with another map or an
 * open scope. To make such calls wait instead, see `curail_buffer_set_busy_timeout`.
 *
 * On a device without concurrent managed access, a map of managed memory counts as a map of the
 * whole buffer, and waits for all work on that buffer.
 */
curail_status curail_map(curail_range range,
                         curail_access access,
                         uint64_t timeout_ns,
                         curail_view *view);

/** Ends a map. Any thread may call this. Does nothing if `view` is all zero. */
curail_status curail_unmap(curail_view view);

/**
 * Starts an upload, and does not wait for GPU work. `function` is called at the point where
 * `curail_upload` would have returned: `source` has been read, and the whole copy is queued. Until
 * then you must not change or free `source`, and a borrowed stream must stay alive. `function`
 * follows the same rules as a callback of `curail_event_on_complete`.
 *
 * The upload is ordered against other work as of this call, and not as of the callback. Until the
 * callback, a call that conflicts with the upload waits for the data to reach the GPU, and
 * synchronizing the stream does not wait for the upload.
 *
 * The data is held in temporary device memory until the stream copies it to `target`. If device
 * memory runs out, or the stream has several hundred unfinished operations, the upload pauses
 * until the stream has caught up.
 */
curail_status curail_upload_async(curail_stream *stream,
                                  curail_range target,
                                  const void *source,
                                  size_t size,
                                  curail_callback function,
                                  void *user_data);

/**
 * Starts a download, and does not wait for GPU work. `function` is called once the data is in
 * `target`, which you must not touch until then. `function` follows the same rules as a callback
 * of `curail_event_on_complete`.
 *
 * The download is ordered exactly like a `curail_copy` called at this point, so you can queue work
 * that overwrites `source` right away. To allow that, curail first copies `source` to temporary
 * device memory of the same size. If there is no room for that copy, the call blocks until earlier
 * transfers have released their temporary memory.
 */
curail_status curail_download_async(curail_stream *stream,
                                    void *target,
                                    size_t size,
                                    curail_range source,
                                    curail_callback function,
                                    void *user_data);

/**
 * Starts a download, and returns without waiting for it. You must not touch or free `target` until
 * the data has arrived.
 *
 * There are two ways to wait for that. `curail_pending_download_wait` waits for this download alone,
 * by the handle that is stored in `pending`. Or pass NULL for `pending`, and use one of curail's calls
 * to wait for the stream, for a later event on it, or for the context. A raw CUDA wait does not cover
 * the download, and a later host function may run before the data has arrived.
 *
 * curail first queues a copy of `source` to temporary device memory of the same size, so you can
 * overwrite or destroy `source` right away. If there is no room for that copy, the call blocks until
 * earlier transfers have released their temporary memory.
 *
 * The call also blocks while this stream's unfinished downloads total at least 16 MiB, and four
 * times the size of the largest of them. If none finishes for 2 seconds, the limit doubles, so that the
 * wait cannot deadlock.
 */
curail_status curail_download_later(curail_stream *stream,
                                    void *target,
                                    size_t size,
                                    curail_range source,
                                    curail_pending_download **pending);

/** Blocks until the data of a `curail_download_later` has arrived, and returns that download's status. */
curail_status curail_pending_download_wait(curail_pending_download *pending,
                                           uint64_t timeout_ns);

/**
 * Releases the handle, and does not block. An unfinished download goes on, and still writes to its
 * target. If the download has failed, or fails later, `curail_context_take_error` reports that.
 */
curail_status curail_pending_download_destroy(curail_pending_download *pending);

/**
 * Starts a `curail_map`, and does not block. `function` receives the view, and follows the same
 * rules as a callback of `curail_event_on_complete`.
 *
 * The map is ordered against other work as of this call: the view shows the results of all earlier
 * work, and later calls that conflict with the map get `CURAIL_ERROR_BUSY`. This call itself
 * returns `CURAIL_ERROR_BUSY` if it conflicts with another map or an open scope, even if the
 * buffer has a busy timeout.
 */
curail_status curail_map_async(curail_range range,
                               curail_access access,
                               curail_view_callback function,
                               void *user_data);

/**
 * Sets how many threads help with the process's uploads and downloads, up to 64.
 *
 * The threads start on first use, and sleep when they are idle. With a count of zero, the thread that
 * starts a transfer does all of its copying. The default is the value of the environment variable
 * `CURAIL_THREADS`, and without that it depends on the number of cores.
 */
curail_status curail_set_transfer_threads(size_t count);

/** How many threads help with uploads and downloads. */
curail_status curail_get_transfer_threads(size_t *count);

/**
 * Sets the method that the process's large uploads use. The default is the value of the environment
 * variable `CURAIL_UPLOAD_METHOD`, and without that it is `CURAIL_UPLOAD_AUTOMATIC`.
 */
curail_status curail_set_upload_method(curail_upload_method method);

/** Gets the method that large uploads are using now, which is never `CURAIL_UPLOAD_AUTOMATIC`. */
curail_status curail_get_upload_method(curail_upload_method *method);

/**
 * Attaches a managed buffer in stream order, like `cudaStreamAttachMemAsync`.
 *
 * You do not need this call under the automatic policy, where curail attaches the buffer whenever
 * work or a map requires it.
 */
curail_status curail_attach(curail_stream *stream, curail_buffer *buffer, curail_attachment to);

/**
 * Starts to migrate managed memory to `location`, which is a device's ordinal or `CURAIL_HOST`.
 * The prefetch runs after earlier work that writes the range. Launches and maps already prefetch
 * automatically where that helps.
 *
 * On a device without concurrent managed access, the call does nothing. `applied`, which may be
 * NULL, receives false in that case and true otherwise.
 */
curail_status curail_prefetch(curail_stream *stream,
                              curail_range range,
                              int location,
                              bool *applied);

/**
 * Advises the driver about managed memory, like `cudaMemAdvise`. From then on, curail no longer
 * prefetches that buffer automatically. `location` must be a device's ordinal or `CURAIL_HOST`,
 * even if the advice does not use a location.
 *
 * On a device without concurrent managed access, the call does nothing. `applied`, which may be
 * NULL, receives false in that case and true otherwise.
 */
curail_status curail_advise(curail_range range, curail_advice advice, int location, bool *applied);

/**
 * Loads PTX, a cubin or a fatbin from memory. PTX need not be NUL-terminated, and may have been
 * saved on Windows. Broken code returns `CURAIL_ERROR_INVALID_CODE`, and the error message
 * includes the compiler's log.
 *
 * Blocks while the driver compiles, and until running kernels finish. Other threads' launches
 * stall meanwhile, so load modules at start-up.
 */
curail_status curail_module_load(curail_context *context,
                                 const void *image,
                                 size_t size,
                                 curail_module **module);

/**
 * Like `curail_module_load`, and blocks in the same way, but reads the code from a file. The
 * module's label is set to `path`.
 */
curail_status curail_module_load_file(curail_context *context,
                                      const char *path,
                                      curail_module **module);

/** Wraps someone else's module of `context`, which must stay loaded while its kernels are in use. */
curail_status curail_module_borrow(curail_context *context,
                                   struct CUmod_st *raw,
                                   curail_module **module);

/**
 * Releases the handle. The module stays loaded while any of its kernels or variables has a handle,
 * or is used by unfinished work.
 */
curail_status curail_module_destroy(curail_module *module);

/** The driver's `CUmodule`, valid while the handle lives. */
curail_status curail_module_get_raw(curail_module *module, struct CUmod_st **raw);

/**
 * Makes a buffer over the `__device__` or `__constant__` variable called `name`, or returns
 * `CURAIL_ERROR_NOT_FOUND`. Loading the variable may block until running kernels finish.
 *
 * Work on all buffers over one variable is ordered together. When you launch a kernel that uses
 * the variable, declare the buffer with `curail_indirect`.
 */
curail_status curail_module_get_global(curail_module *module,
                                       const char *name,
                                       curail_buffer **buffer);

/**
 * Finds the kernel called `name`, or returns `CURAIL_ERROR_NOT_FOUND`.
 *
 * The kernel is loaded right away, which may block until running kernels finish. Its first launch
 * then does not have to block.
 */
curail_status curail_kernel_load(curail_module *module, const char *name, curail_kernel **kernel);

/**
 * Wraps a kernel that someone else has loaded in `context`, such as one from
 * `cudaGetFuncBySymbol`. `raw` may also be a `CUkernel`, cast as for `cuLaunchKernel`. The kernel
 * must stay loaded while it is in use.
 *
 * If the driver has not loaded the kernel yet, this call loads it, and may block until running
 * kernels finish.
 */
curail_status curail_kernel_borrow(curail_context *context,
                                   struct CUfunc_st *raw,
                                   curail_kernel **kernel);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_kernel_destroy(curail_kernel *kernel);

/** The driver's `CUfunction`, valid while the handle lives. */
curail_status curail_kernel_get_raw(curail_kernel *kernel, struct CUfunc_st **raw);

/**
 * Queues `kernel` after all earlier work that conflicts with its arguments. The kernel must read
 * and write only the memory that its arguments declare.
 *
 * With CUDA 12.4 and later, curail checks the number and sizes of the arguments against the
 * kernel's parameters.
 */
curail_status curail_launch(curail_stream *stream,
                            curail_kernel *kernel,
                            const curail_launch_config *config,
                            const curail_arg *args,
                            size_t count);

/**
 * Launches a `CUfunction` of the stream's context, or a `CUkernel` cast to one, without needing a
 * `curail_kernel` handle. `curail.cuh` launches `__global__` functions this way.
 *
 * The arguments are not checked against the kernel's parameters. The first launch of a kernel may
 * block while the driver loads it. In other respects this is like `curail_launch`.
 */
curail_status curail_launch_raw(curail_stream *stream,
                                struct CUfunc_st *raw,
                                const curail_launch_config *config,
                                const curail_arg *args,
                                size_t count);

/**
 * Computes the kernel's occupancy for the block size, shared memory and cluster size in `config`.
 * The grid in `config` is ignored.
 */
curail_status curail_kernel_get_occupancy(curail_kernel *kernel,
                                          const curail_launch_config *config,
                                          curail_occupancy *occupancy);

/**
 * Begins a scope, in which you queue work directly on the raw stream, such as a TensorRT
 * inference, a cuBLAS call or a `<<<>>>` launch. `uses` declares the memory that this work reads
 * and writes. Those declarations apply to everything that you queue before `curail_scope_end`.
 *
 * During the scope, the stream's context is current. Other calls that conflict with `uses` get
 * `CURAIL_ERROR_BUSY`, or wait if the buffer has a busy timeout
 * (`curail_buffer_set_busy_timeout`). If you queue some of the work on another stream, make this
 * stream wait for that work before the scope ends. If the stream is being captured, the scope's
 * work is captured too.
 *
 * An out-of-order stream chooses a CUDA stream for each scope, so call `curail_stream_get_raw` after
 * the scope has begun.
 */
curail_status curail_scope_begin(curail_stream *stream,
                                 const curail_use *uses,
                                 size_t count,
                                 curail_scope **scope);

/** Makes the context current until `curail_scope_end`, and orders nothing. */
curail_status curail_context_enter(curail_context *context, curail_scope **scope);

/**
 * Ends a scope, and restores the context that was current before it. Does nothing if `scope` is
 * NULL.
 *
 * The call fails and leaves the scope open if another thread began the scope, or if a scope nested
 * in it is still open. After any other failure, the scope has ended.
 */
curail_status curail_scope_end(curail_scope *scope);

/**
 * Allocates slots for frames of at most `input_size` bytes going in and `output_size` coming out.
 * Blocks as `curail_buffer_create` does.
 */
curail_status curail_pipeline_create(curail_context *context,
                                     size_t input_size,
                                     size_t output_size,
                                     const curail_pipeline_options *options,
                                     curail_pipeline **pipeline);

/**
 * Closes the pipeline, cancels any acquired slots, discards the results that have not been
 * received, and releases the handle.
 */
curail_status curail_pipeline_destroy(curail_pipeline *pipeline);

/**
 * Acquires a free slot, and blocks until there is one. Returns `CURAIL_ERROR_CLOSED` after
 * `curail_pipeline_close`.
 *
 * A submitted slot becomes free only when its result is received. So a thread that both acquires
 * and receives must pass `CURAIL_TRY`, or it would wait for itself. For live video, also pass
 * `CURAIL_TRY`, and drop the frame if the call returns `CURAIL_ERROR_BUSY`.
 */
curail_status curail_pipeline_acquire(curail_pipeline *pipeline,
                                      uint64_t timeout_ns,
                                      curail_slot *slot);

/** Uploads a frame to the start of the slot's input. Blocks as `curail_upload` does. */
curail_status curail_slot_upload(curail_slot slot, const void *source, size_t size);

/**
 * Uploads a frame whose planes are not contiguous or have padded rows, such as NV12 from a
 * decoder. Blocks as `curail_upload` does. If any plane does not fit, none is uploaded.
 */
curail_status curail_slot_upload_planes(curail_slot slot, const curail_plane *planes, size_t count);

/**
 * Maps the slot's own host buffer, so that a decoder or `read` can write the frame directly into
 * it. This saves the CPU copy that `curail_slot_upload` makes. The host buffer has the same size
 * as the slot's input. After writing the frame, call `curail_unmap` and then
 * `curail_slot_upload_mapped`.
 *
 * The first map of a slot allocates the host buffer. Later maps block until the slot's previous
 * frame has been uploaded.
 */
curail_status curail_slot_map(curail_slot slot, uint64_t timeout_ns, curail_view *view);

/**
 * Uploads the first `size` bytes that were written through `curail_slot_map` to the start of the
 * slot's input.
 */
curail_status curail_slot_upload_mapped(curail_slot slot, size_t size);

/**
 * Submits the slot, after you have queued the frame's work. The result is the first `size` bytes
 * of the slot's output. If the call fails, you still hold the slot.
 */
curail_status curail_slot_submit(curail_slot slot, size_t size);

/** Drops the frame, and frees its slot. Does nothing if `slot` is all zero. */
curail_status curail_slot_cancel(curail_slot slot);

/**
 * Copies the oldest result into the `size` bytes at `target`, and frees the result's slot. Blocks
 * until there is a result. `received`, which may be NULL, receives the result's size.
 *
 * Returns `CURAIL_ERROR_CLOSED` once the pipeline is closed and empty. After any other failure,
 * the result stays in the pipeline.
 */
curail_status curail_pipeline_receive(curail_pipeline *pipeline,
                                      void *target,
                                      size_t size,
                                      uint64_t timeout_ns,
                                      size_t *received);

/**
 * Maps the oldest result for reading, in its slot's host memory. This saves the CPU copy that
 * `curail_pipeline_receive` makes. The call blocks and fails as `curail_pipeline_receive` does.
 * `curail_unmap` frees the slot, and you can receive later results before you unmap this one.
 *
 * A pipeline with very large results does not allocate host memory for them in advance, so this
 * call allocates it on first use.
 */
curail_status curail_pipeline_receive_mapped(curail_pipeline *pipeline,
                                             uint64_t timeout_ns,
                                             curail_view *view);

/**
 * Tells the pipeline that no more frames will come. You can still submit the slots that you have
 * acquired, and receive their results.
 */
curail_status curail_pipeline_close(curail_pipeline *pipeline);

/**
 * Processes `input` into `output` one chunk at a time, and overlaps the chunks' uploads, GPU work
 * and downloads. Blocks until all of `output` has been written.
 *
 * `input` and `output` are pageable memory, and must not overlap. Each holds `items` items, such
 * as elements, rows or frames. An item is never split between chunks. `work` is called for each
 * chunk in order, on the calling thread, and should only queue work. If `work` fails, this call
 * returns that failure, and leaves `output` partly written.
 */
curail_status curail_process(curail_context *context,
                             const void *input,
                             size_t input_size,
                             void *output,
                             size_t output_size,
                             size_t items,
                             curail_chunk_function work,
                             void *user_data);

/** Starts to capture `streams`, which must be of one context, and not default streams. */
curail_status curail_capture_begin(curail_stream *const *streams,
                                   size_t count,
                                   curail_capture **capture);

/**
 * Ends a capture, and makes a graph of it. Any thread may call this. Blocks while the driver
 * instantiates the graph, but does not wait for GPU work.
 *
 * The capture's handle is released even if the call fails, unless the cause is an invalid handle
 * or a NULL pointer among the arguments.
 */
curail_status curail_capture_end(curail_capture *capture, curail_graph **graph);

/**
 * Ends a capture, and replaces the work of `graph` with the captured work. Replays that are
 * already queued still run the old work. The capture's handle is released as by
 * `curail_capture_end`.
 *
 * If the capture has the same kinds of call in the same order and with the same dependencies, the
 * graph is updated in place, which costs a fraction of making a new graph. Argument values,
 * buffers, sizes and launch shapes may all differ. If the calls or their dependencies differ, the
 * graph is rebuilt.
 *
 * The graph may also be rebuilt if a copy or a fill of a CUDA array changes, if a buffer is in
 * another kind of memory than before, if a copy changes between one row and several rows, or if a
 * scope contains a 2D or 3D copy made directly with CUDA.
 *
 * `in_place`, which may be NULL, receives whether the update was in place. `graph` must belong to
 * the same context as the capture, and must not be borrowed. If the call fails, `graph` is
 * unchanged.
 */
curail_status curail_capture_update(curail_capture *capture, curail_graph *graph, bool *in_place);

/** Ends a capture, and discards what it has recorded. Does nothing if `capture` is NULL. */
curail_status curail_capture_cancel(curail_capture *capture);

/**
 * Wraps an executable graph that someone else owns in `context`. `raw` must stay alive until the
 * handle is destroyed. `uses` lists the memory that the graph reads and writes. curail orders each
 * replay by that list, and keeps those buffers alive.
 */
curail_status curail_graph_borrow(curail_context *context,
                                  struct CUgraphExec_st *raw,
                                  const curail_use *uses,
                                  size_t count,
                                  curail_graph **graph);

/**
 * Launches a graph on `stream`. The replay is ordered against other work by the bytes that the
 * graph reads and writes. Replays of one graph run one after another.
 */
curail_status curail_replay(curail_stream *stream, curail_graph *graph);

/** Releases the handle. Replays that are queued go on. */
curail_status curail_graph_destroy(curail_graph *graph);

/** The driver's `CUgraphExec`, valid until the handle is destroyed, or an update rebuilds the graph. */
curail_status curail_graph_get_raw(curail_graph *graph, struct CUgraphExec_st **raw);

/**
 * The `CUgraph` that the graph was instantiated from, to clone, to print, or to add to another as a
 * child. It is valid until the handle is destroyed or the graph updated. A borrowed graph has none.
 */
curail_status curail_graph_get_raw_template(curail_graph *graph, struct CUgraph_st **raw);

/**
 * Makes a buffer over another library's DLPack tensor, without a copy. The tensor must be in
 * device, pinned or managed memory.
 *
 * `stream` must be the stream that you named to the tensor's producer, as in Python's
 * `tensor.__dlpack__(stream=raw)`. The producer has then made that stream wait for the work that
 * writes the tensor. All later work on the buffer follows that work, on any stream. If the producer
 * uses the tensor again afterwards, declare its work with `curail_scope_begin`.
 *
 * The buffer runs from the tensor's lowest byte to its highest. The call fills in `layout` with
 * the element type, the shape, the strides and the first element's offset in the buffer. If the
 * tensor is read-only, then so is the buffer.
 *
 * If the call succeeds, curail owns the tensor. It calls the tensor's deleter on one of curail's
 * background threads, once the buffer has been destroyed and the work on it has finished. If the
 * call fails, the tensor is still yours.
 */
curail_status curail_tensor_import(curail_stream *stream,
                                   void *tensor,
                                   curail_dlpack_form form,
                                   curail_tensor_layout *layout,
                                   curail_buffer **buffer);

/**
 * Makes a DLPack tensor over a range, for another library, without a copy.
 *
 * `stream` must be the consumer's stream, which Python passes to `__dlpack__`. Wrap it with
 * `curail_stream_borrow`. The call makes that stream wait for the earlier writes to the tensor's
 * bytes, and also for the earlier reads unless the tensor is read-only. For pinned or managed
 * memory, the call blocks until that work has finished, because the consumer might read the tensor
 * with the CPU. If you set `layout->as_device_memory`, the tensor is labelled as device memory, and
 * the call does not block.
 *
 * curail cannot see the consumer's work on the tensor. So if you also queue work on the range before
 * the tensor is deleted, put the consumer's work between `curail_scope_begin` and `curail_scope_end`.
 *
 * The tensor keeps the buffer alive, and the consumer must call its deleter once. The consumer may
 * call it while its own work on the tensor is still queued, and during a graph capture. curail lets
 * that work finish before it reuses the memory or starts conflicting work. Work conflicts if it
 * writes the tensor's bytes, or reads them and the tensor was writable.
 *
 * By default the consumer's work may be on any stream, so curail must wait for the whole context,
 * as `cudaFree` does, before the bytes are used again. Deleting the tensor only notes that. The
 * next call that queues conflicting work blocks during the wait, and so does every CUDA launch on
 * other threads. If the consumer uses only `stream`, or makes `stream` wait for its other streams
 * before the deletion, set `layout->single_stream`. A later call that queues conflicting work then
 * returns at once, and the GPU starts that work after the work that `stream` had at the deletion.
 * The CUDA stream must then outlive the tensor, and no thread may begin a capture of it while the
 * deleter is running.
 *
 * Even with `single_stream`, curail waits for the whole context if one of these is true when the
 * deleter runs:
 *
 * - `stream` is being captured, the deleter has been called from a host function, or the process is
 *   exiting.
 * - `stream` is a per-thread stream, and the deleter runs on a thread other than this call's.
 * - The bytes are mapped, or an open scope covers them.
 * - A pageable upload or download of the bytes has not queued all of its copies yet.
 * - An earlier tensor over the bytes was deleted, and its wait for the whole context is pending.
 *
 * While the buffer exists, deleting a tensor does not start the wait for the whole context. That wait
 * starts when a call needs the bytes, when memory runs out, or when you trim or close the context. It
 * is also scheduled once the buffer has been destroyed and all of its tensors have been deleted. A
 * background thread then does it, possibly a second or more later.
 *
 * Two kinds of buffer cannot use that thread if they have no release hook: one from
 * `curail_buffer_register`, and on a Jetson one that borrows managed memory. For those,
 * `curail_buffer_destroy` does the waiting, and blocks. If the tensor outlives such a buffer, its
 * deleter blocks instead, and you must not free the memory until the deleter has returned. The
 * deleter does not wait inside a `cudaLaunchHostFunc` callback. While the process is exiting,
 * neither the deleter nor `curail_buffer_destroy` waits. The GPU may then still be using the
 * memory when they return. If that can happen, create the buffer with a release hook, and free the
 * memory there.
 */
curail_status curail_tensor_export(curail_stream *stream,
                                   curail_range range,
                                   const curail_tensor_layout *layout,
                                   curail_dlpack_form form,
                                   void **tensor);

/**
 * Imports memory that Vulkan, Direct3D or a Linux driver has exported. This takes far longer than
 * a launch, so do it once for each surface of a pool.
 *
 * The handle stays yours, whether the call succeeds or fails, and you may close it right
 * afterwards. If you import one descriptor several times, the buffers are ordered against each
 * other.
 *
 * Returns `CURAIL_ERROR_INVALID_ARGUMENT` if the handle is of another type or another GPU, or if
 * the buffer does not fit in the memory. Returns `CURAIL_ERROR_UNSUPPORTED` if the device does not
 * import such handles.
 */
curail_status curail_external_memory_import(curail_context *context,
                                            const curail_memory_import *description,
                                            curail_external_memory **memory);

/**
 * Registers the OpenGL object with this `name`. For a buffer object, `target` is zero. For a
 * texture or a renderbuffer, it is `GL_TEXTURE_2D`, `GL_RENDERBUFFER` or the like, and the memory's
 * buffer is a CUDA array over mip level 0 of the first layer. With `CURAIL_READ`, the memory's
 * buffer is read-only. This takes far longer than a launch, so do it once for each object of a
 * pool.
 *
 * The object's OpenGL context must be current for this call, for each acquire and release, and for
 * `curail_external_memory_destroy`. OpenGL must not delete the object, or give it new storage,
 * until then. No semaphore is needed, because the driver orders an acquire after OpenGL's earlier
 * commands, and OpenGL's later commands after a release.
 */
curail_status curail_external_memory_register_gl(curail_context *context,
                                                 uint32_t name,
                                                 uint32_t target,
                                                 curail_access access,
                                                 curail_external_memory **memory);

/**
 * Registers an `EGLImage`. This takes far longer than a launch, so do it once for each surface of
 * a pool.
 *
 * Each plane is a pitched buffer if the image is stored in plain rows, and otherwise a CUDA array.
 * The driver gives only the first plane's pitch. If the rows of the other planes hold a different
 * number of bytes, as in I420, pass their pitch as `chroma_pitch`. For NV12, pass zero.
 *
 * The driver does not order the work on an EGL image against its producer. Acquire the image only
 * when the producer has finished the frame. After the release, wait for one of its buffers, or for
 * an event, before you give the frame back.
 *
 * `release` may be NULL. It is called as for `curail_buffer_borrow`, once the image has been
 * unregistered. The image must stay valid until then.
 */
curail_status curail_external_memory_register_egl(curail_context *context,
                                                  void *image,
                                                  size_t chroma_pitch,
                                                  curail_release_hook release,
                                                  void *user_data,
                                                  curail_external_memory **memory);

/**
 * Gives a new handle to the buffer over one plane of the memory. Only an EGL image can have more
 * than plane 0.
 *
 * OpenGL may move its memory between a release and the next acquire, so get the buffer of OpenGL's
 * memory again after each acquire. Work on a buffer from before a move is refused. The buffers of
 * other memory never change.
 *
 * The buffer cannot be given the manual policy, or be the source of `curail_snapshot`, because a
 * release would not wait for such work.
 */
curail_status curail_external_memory_get_buffer(curail_external_memory *memory,
                                                size_t plane,
                                                curail_buffer **buffer);

/**
 * Destroys the handle. The driver's objects are freed once the memory's buffers have been destroyed
 * too, and their work has finished.
 *
 * OpenGL's memory is different. If it is still acquired, this call first does a `curail_release`.
 * It then blocks until the GPU's queued work has finished, and unregisters the object. If a stream
 * is still waiting for an external semaphore after two seconds, the call gives up. The object then
 * stays registered, and `curail_context_take_error` says so.
 */
curail_status curail_external_memory_destroy(curail_external_memory *memory);

/**
 * Imports a semaphore that Vulkan or Direct3D has exported. `handle` is its file descriptor, or on
 * Windows its `HANDLE`. The handle stays yours, whether the call succeeds or fails, and you may
 * close it right afterwards.
 */
curail_status curail_external_semaphore_import(curail_context *context,
                                               curail_semaphore_handle_type handle_type,
                                               ptrdiff_t handle,
                                               curail_external_semaphore **semaphore);

/** Destroys the handle. This does not cancel a wait or a signal that is queued. */
curail_status curail_external_semaphore_destroy(curail_external_semaphore *semaphore);

/**
 * Takes `count` memories over from the other API. Unless `semaphore` is NULL, the stream first
 * waits for it. `value` is for a timeline, and a binary semaphore ignores it. If the call fails,
 * none of the memories is acquired.
 *
 * All later work on the memories' buffers, on any stream, starts after that wait. `count` may be
 * zero, to make only this stream wait. An acquire cannot be captured, but the work between an
 * acquire and a release can be a graph's replay.
 *
 * If the semaphore is never signalled, that later work never starts. Waits with a timeout still
 * end, destroying does not hang, and the process can exit.
 *
 * Binary semaphores have two rules. Submit the other API's signal before this call, and use one
 * semaphore for each direction.
 */
curail_status curail_acquire(curail_stream *stream,
                             curail_external_memory *const *memories,
                             size_t count,
                             curail_external_semaphore *semaphore,
                             uint64_t value);

/**
 * Gives `count` memories back to the other API, after all the work that has been queued on their
 * buffers, on any stream. Unless `semaphore` is NULL, the stream then signals it. `value` is for a
 * timeline, and must be more than the last one that was signalled through this semaphore. A binary
 * semaphore ignores it.
 *
 * `count` may be zero, to signal after this stream's work only. A release cannot be captured.
 */
curail_status curail_release(curail_stream *stream,
                             curail_external_memory *const *memories,
                             size_t count,
                             curail_external_semaphore *semaphore,
                             uint64_t value);

/**
 * Makes a file descriptor from which another process can import the buffer. The buffer must have
 * been created with `shareable`, and you must close the descriptor. The memory stays allocated
 * while any process has a buffer or a descriptor for it. Blocks only if the buffer is new and is
 * still being zeroed.
 *
 * curail does not order the work of two processes on an exported buffer. If you need that, use a
 * `curail_publisher`. On Windows, all of the functions for sharing between processes return
 * `CURAIL_ERROR_UNSUPPORTED`.
 */
curail_status curail_buffer_export(curail_buffer *buffer, int *descriptor);

/**
 * Makes a buffer over memory that another process has exported from the same GPU. `size` must be
 * the size that the exported buffer was created with. You still own the descriptor, and may close
 * it after the call.
 */
curail_status curail_buffer_import(curail_context *context,
                                   int descriptor,
                                   size_t size,
                                   curail_buffer **buffer);

/**
 * Gets a legacy CUDA IPC handle for a range of device memory, to pass to PyTorch, CuPy or Triton.
 * The range must not be empty, and its memory must not be `shareable` or borrowed from a
 * stream-ordered pool. Blocks only if the buffer is new and is
 * still being zeroed.
 *
 * Keep the buffer until every other process has closed the handle. You must order the other
 * processes' work yourself. Those processes can also access any other buffers in the same driver
 * allocation. curail never reuses the exported memory for another buffer.
 */
curail_status curail_buffer_export_ipc(curail_range range, curail_ipc_handle *handle);

/**
 * Makes a buffer over another process's device memory, from a legacy CUDA IPC handle. After the
 * buffer's last use, curail closes the IPC handle when the device is quiet or when
 * `curail_context_trim` is called.
 *
 * Until the IPC handle is closed, the other process must stay alive and keep the memory allocated.
 * You must order that process's work yourself.
 */
curail_status curail_buffer_import_ipc(curail_context *context,
                                       const curail_ipc_handle *handle,
                                       curail_buffer **buffer);

/**
 * Makes a ring of slots of `slot_size` bytes each, and listens on a Unix socket at `path`. A
 * socket that a dead publisher has left there is replaced. Blocks as `curail_buffer_create` does.
 *
 * Returns `CURAIL_ERROR_BUSY` if a live process is using the path, and `CURAIL_ERROR_UNSUPPORTED`
 * if the device cannot export its memory.
 */
curail_status curail_publisher_create(curail_context *context,
                                      const char *path,
                                      size_t slot_size,
                                      const curail_publisher_options *options,
                                      curail_publisher **publisher);

/**
 * Closes the channel to new frames, and blocks until the GPU work on the published frames has
 * finished. The call does not wait for the subscribers, which can receive the remaining frames
 * even after this process has ended. You must still destroy the handle.
 */
curail_status curail_publisher_close(curail_publisher *publisher, uint64_t timeout_ns);

/**
 * Releases the handle, cancels any acquired slots, frees the socket's path and closes the channel,
 * without blocking. Frames that have been published are still delivered. If the process then
 * exits, the exit waits up to five seconds for the GPU work on those frames.
 *
 * If a process exits without closing or destroying its publisher, the subscribers treat that as a
 * crash.
 */
curail_status curail_publisher_destroy(curail_publisher *publisher);

/** How many subscribers there are now. */
curail_status curail_publisher_count_subscribers(curail_publisher *publisher, size_t *count);

/**
 * Blocks until at least `count` subscribers are connected. A subscriber gets only the frames that
 * are published after it has connected.
 */
curail_status curail_publisher_wait_for_subscribers(curail_publisher *publisher,
                                                    size_t count,
                                                    uint64_t timeout_ns);

/**
 * Gets a file descriptor that is readable whenever `curail_publisher_acquire` would not have to
 * wait. The publisher owns the descriptor: poll it, but do not read or close it.
 */
curail_status curail_publisher_get_descriptor(curail_publisher *publisher, int *descriptor);

/**
 * Blocks until there is a slot that no subscriber holds, and sets `slot` to that slot's buffer.
 * The buffer is not cleared, so it may still hold an earlier frame. Do not destroy the handle. It
 * is valid until you publish or cancel the slot.
 */
curail_status curail_publisher_acquire(curail_publisher *publisher,
                                       uint64_t timeout_ns,
                                       curail_buffer **slot);

/**
 * Publishes the first `size` bytes of a slot, with a `timestamp` and up to `CURAIL_MOST_METADATA`
 * bytes of `metadata`. curail passes the timestamp on without interpreting it. If the call fails,
 * you still hold the slot.
 *
 * Does not block. Subscribers get the frame once the work that has been queued on the buffer has
 * finished, and get frames in the order they were published.
 */
curail_status curail_publisher_publish(curail_publisher *publisher,
                                       curail_buffer *slot,
                                       size_t size,
                                       uint64_t timestamp,
                                       const void *metadata,
                                       size_t metadata_size);

/** Gives a slot back without publishing it. */
curail_status curail_publisher_cancel(curail_publisher *publisher, curail_buffer *slot);

/**
 * Connects to the channel at `path`. The subscriber gets the frames that are published from then
 * on. Blocks until a publisher is listening and has answered. Even with `CURAIL_TRY`, the call
 * waits up to a tenth of a second for the answer of a publisher that is already listening.
 *
 * The publisher must run as this process's user or as root. Without that check, anyone who could
 * create the path could feed frames to this process.
 *
 * Returns `CURAIL_ERROR_IO` if the publisher runs as another user, or does not admit this
 * process's user. Returns `CURAIL_ERROR_UNSUPPORTED` if the publisher uses another version of the
 * protocol, and `CURAIL_ERROR_WRONG_CONTEXT` if it is on another GPU.
 */
curail_status curail_subscriber_connect(curail_context *context,
                                        const char *path,
                                        curail_delivery delivery,
                                        uint64_t timeout_ns,
                                        curail_subscriber **subscriber);

/** As `curail_subscriber_connect`, but the publisher must run as the user with the id `user`, or as root. */
curail_status curail_subscriber_connect_to_user(curail_context *context,
                                                const char *path,
                                                uint32_t user,
                                                curail_delivery delivery,
                                                uint64_t timeout_ns,
                                                curail_subscriber **subscriber);

/** Leaves the channel. The frames that have been received stay valid. */
curail_status curail_subscriber_destroy(curail_subscriber *subscriber);

/**
 * Gets a file descriptor that is readable while a frame is waiting or the channel has ended. It
 * can also become readable spuriously, so receive with `CURAIL_TRY` after polling. The subscriber
 * owns the descriptor: poll it, but do not read or close it.
 */
curail_status curail_subscriber_get_descriptor(curail_subscriber *subscriber, int *descriptor);

/**
 * Receives a frame, and blocks until there is one.
 *
 * After all published frames have been received, the call returns `CURAIL_ERROR_CLOSED` if the
 * publisher has closed the channel, and `CURAIL_ERROR_IO` if the publisher has died or its GPU
 * work has failed.
 */
curail_status curail_subscriber_receive(curail_subscriber *subscriber,
                                        uint64_t timeout_ns,
                                        curail_frame *frame);

/**
 * Reports the context and device of a live raw stream. A default stream belongs to the current
 * context.
 *
 * The `curail_inspect_*` functions create no context, and you can call them without using any
 * other part of curail.
 */
curail_status curail_inspect_stream(struct CUstream_st *raw, curail_stream_info *info);

/**
 * Reports what kind of memory an address is in, and which context and device own it. `pointer` may
 * be any address.
 */
curail_status curail_inspect_pointer(const void *pointer, curail_pointer_info *info);

/**
 * Checks that kernels on the live stream `raw` can access each of `pointers`. NULL pointers are
 * skipped.
 *
 * Returns `CURAIL_ERROR_WRONG_CONTEXT` if a pointer is to device memory of another context or
 * device. The error message names the first such pointer, and both contexts. Returns
 * `CURAIL_ERROR_INVALID_ARGUMENT` if a pointer is not CUDA memory, and the message names that
 * pointer.
 */
curail_status curail_inspect_together(struct CUstream_st *raw,
                                      const void *const *pointers,
                                      size_t count);

/**
 * Sets an object's label, which is its name in error messages, race reports and traces. `object`
 * is a context, stream, event, buffer, texture, surface, module, kernel, pipeline, graph,
 * external semaphore, publisher or subscriber. `label` is copied.
 */
curail_status curail_set_label(const void *object, const char *label);

/**
 * Copies an object's label into the `size` bytes at `label`. The copy is truncated if it does not
 * fit, and is always NUL-terminated.
 */
curail_status curail_get_label(const void *object, char *label, size_t size);

/** Opens the context of a stream or a buffer. The new handle is yours to destroy. */
curail_status curail_context_of(const void *object, curail_context **context);

/**
 * Turns the race check on, for work queued from now on. The environment variable `CURAIL_CHECK=1`
 * turns it on too, and also prints each new race to standard error.
 *
 * The check looks at buffers under the manual policy. It reports conflicting accesses that have
 * nothing to order them, even if they did not overlap in this run. It sees only calls made through
 * curail, so a program can have a race that the check does not report.
 */
curail_status curail_check_start(void);

/** Turns the race check off. `curail_check_take_race` still returns the races found so far. */
curail_status curail_check_stop(void);

/**
 * Removes the oldest race from the queue of races found, and writes it to `race`. If the queue is
 * empty, `race->count` is zero.
 */
curail_status curail_check_take_race(curail_race *race);

/**
 * Records the file and line of this thread's next curail call, for race reports and traces.
 *
 * The macros at the end of this header call this function for you, and bindings to other languages
 * may call it too. It does nothing unless the race check or a trace is on. `file` is copied.
 */
void curail_note_site(const char *file, uint32_t line);

/**
 * Starts recording a timeline to the file at `path`, for Perfetto and `curail explain`. The
 * environment variable `CURAIL_TRACE=file.json` does the same for a whole run. If a trace is
 * already running, it is stopped first. Blocks on the file system.
 *
 * The file is written by `curail_trace_flush`, by `curail_trace_stop` and at exit. A trace keeps
 * its first 500,000 records, and only counts the rest. The environment variable
 * `CURAIL_TRACE_RECORDS` changes that limit.
 */
curail_status curail_trace_start(const char *path);

/**
 * Rewrites the trace file with all work that has finished so far, and keeps tracing. Does nothing
 * if no trace is running. Blocks on the file system, but never waits for the GPU.
 */
curail_status curail_trace_flush(void);

/**
 * Writes the trace file as `curail_trace_flush` does, blocks in the same way, and then ends the
 * trace. The trace ends even if the file cannot be written.
 */
curail_status curail_trace_stop(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

/* The helpers below only fill in structs, which bindings to other languages do themselves. */

/* All of a buffer. */
static inline curail_range curail_whole(curail_buffer *buffer) {
    curail_range range = {buffer, 0, 0, CURAIL_RANGE_WHOLE};
    return range;
}

/* `size` bytes of a buffer, from `offset`. */
static inline curail_range curail_part(curail_buffer *buffer, size_t offset, size_t size) {
    curail_range range = {buffer, offset, size, 0};
    return range;
}

/* Declares that some work only reads a range. */
static inline curail_use curail_reads(curail_range range) {
    curail_use use = {range, CURAIL_READ, 0};
    return use;
}

/* Declares that some work writes a range, and may read it too. */
static inline curail_use curail_writes(curail_range range) {
    curail_use use = {range, CURAIL_WRITE, 0};
    return use;
}

/* An argument: the address of a range that the kernel only reads. */
static inline curail_arg curail_in(curail_range range) {
    curail_arg arg = {CURAIL_ARG_POINTER, 0, curail_reads(range), NULL, 0};
    return arg;
}

/* An argument: the address of a range that the kernel writes, and may read too. */
static inline curail_arg curail_out(curail_range range) {
    curail_arg arg = {CURAIL_ARG_POINTER, 0, curail_writes(range), NULL, 0};
    return arg;
}

/* Declares memory that the kernel accesses through stored pointers, or as a module variable. It
 * goes in the list of arguments, but is not passed to the kernel. */
static inline curail_arg curail_indirect(curail_use use) {
    curail_arg arg = {CURAIL_ARG_INDIRECT, 0, use, NULL, 0};
    return arg;
}

/* Says that the kernel also uses memory which the launch does not declare, so that an out-of-order
 * stream then starts the launch after all earlier work, and ends it before any later work starts.
 * This goes in the list of arguments, but is not passed to the kernel. */
static inline curail_arg curail_undeclared(void) {
    curail_arg arg = {CURAIL_ARG_UNDECLARED, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, NULL, 0};
    return arg;
}

/* An argument: a texture object, whose buffer the kernel reads. */
static inline curail_arg curail_in_texture(curail_texture *texture) {
    curail_arg arg = {CURAIL_ARG_TEXTURE, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, texture, 0};
    return arg;
}

/* An argument: a surface object, whose array the kernel only reads. */
static inline curail_arg curail_in_surface(curail_surface *surface) {
    curail_arg arg = {CURAIL_ARG_SURFACE, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, surface, 0};
    return arg;
}

/* An argument: a surface object, whose array the kernel writes, and may read too. */
static inline curail_arg curail_out_surface(curail_surface *surface) {
    curail_arg arg = {CURAIL_ARG_SURFACE, 0, {{NULL, 0, 0, 0}, CURAIL_WRITE, 0}, surface, 0};
    return arg;
}

/* An argument passed by value: the `size` bytes at `value`, which are copied at the launch. */
static inline curail_arg curail_value(const void *value, size_t size) {
    curail_arg arg = {CURAIL_ARG_VALUE, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, value, size};
    return arg;
}

/* An argument passed by value: a variable, which is copied at the launch. It must have the same
 * type as the kernel's parameter. */
#define CURAIL_VALUE(variable) curail_value(&(variable), sizeof(variable))

/* Like curail_value, but curail does not search the value for addresses. So a pointer in the value
 * does not order the launch against other work. */
static inline curail_arg curail_unordered(const void *value, size_t size) {
    curail_arg arg = {CURAIL_ARG_UNORDERED, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, value, size};
    return arg;
}

/* A 1D launch with 256 threads per block, and enough blocks for `threads` threads. The grid is
 * capped at INT32_MAX blocks. */
static inline curail_launch_config curail_linear(size_t threads) {
    curail_launch_config config = {sizeof config, {INT32_MAX, 1, 1}, {256, 1, 1}, 0, 0, {0}, 0};
    size_t blocks = threads == 0 ? 1 : (threads - 1) / 256 + 1;
    if (blocks < INT32_MAX) config.grid[0] = blocks & INT32_MAX;
    return config;
}

/* Race reports and traces name the file and line of a call. For that, these macros stand in for
 * the functions that can appear there. Define CURAIL_NO_CALL_SITES to do without them. */
#ifndef CURAIL_NO_CALL_SITES

/* A function, so that the site is noted after the arguments have been worked out. */
#define CURAIL_SITED_(name, arguments, ...)                                                   \
    static inline curail_status name##_at_(const char *file_, uint32_t line_, __VA_ARGS__) { \
        curail_note_site(file_, line_);                                                       \
        return name arguments;                                                                \
    }

CURAIL_SITED_(curail_context_primary, (device, options, context), int device,
              const curail_context_options *options, curail_context **context)
#define curail_context_primary(...) curail_context_primary_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_separate, (device, options, context), int device,
              const curail_context_options *options, curail_context **context)
#define curail_context_separate(...) curail_context_separate_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_close, (context, timeout_ns), curail_context *context,
              uint64_t timeout_ns)
#define curail_context_close(...) curail_context_close_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_enable_peer_access, (context, peer), curail_context *context,
              curail_context *peer)
#define curail_context_enable_peer_access(...) \
    curail_context_enable_peer_access_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_synchronize, (context, timeout_ns, mode), curail_context *context,
              uint64_t timeout_ns, curail_wait_mode mode)
#define curail_context_synchronize(...) \
    curail_context_synchronize_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_take_error, (context, error), curail_context *context,
              curail_status *error)
#define curail_context_take_error(...) \
    curail_context_take_error_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_trim, (context), curail_context *context)
#define curail_context_trim(...) curail_context_trim_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_create, (context, options, stream), curail_context *context,
              const curail_stream_options *options, curail_stream **stream)
#define curail_stream_create(...) curail_stream_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_is_out_of_order, (stream, out_of_order), curail_stream *stream,
              bool *out_of_order)
#define curail_stream_is_out_of_order(...) \
    curail_stream_is_out_of_order_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_wait_event, (stream, event), curail_stream *stream,
              curail_event *event)
#define curail_stream_wait_event(...) \
    curail_stream_wait_event_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_wait_stream, (stream, other), curail_stream *stream,
              curail_stream *other)
#define curail_stream_wait_stream(...) \
    curail_stream_wait_stream_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_query, (stream, done), curail_stream *stream, bool *done)
#define curail_stream_query(...) curail_stream_query_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_stream_synchronize, (stream, timeout_ns, mode), curail_stream *stream,
              uint64_t timeout_ns, curail_wait_mode mode)
#define curail_stream_synchronize(...) \
    curail_stream_synchronize_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_host_function, (stream, uses, count, function, user_data),
              curail_stream *stream, const curail_use *uses, size_t count,
              curail_callback function, void *user_data)
#define curail_host_function(...) curail_host_function_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_record, (stream, event), curail_stream *stream, curail_event **event)
#define curail_event_record(...) curail_event_record_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_record_timed, (stream, event), curail_stream *stream,
              curail_event **event)
#define curail_event_record_timed(...) \
    curail_event_record_timed_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_create_unrecorded, (context, event), curail_context *context,
              curail_event **event)
#define curail_event_create_unrecorded(...) \
    curail_event_create_unrecorded_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_query, (event, done), curail_event *event, bool *done)
#define curail_event_query(...) curail_event_query_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_synchronize, (event, timeout_ns, mode), curail_event *event,
              uint64_t timeout_ns, curail_wait_mode mode)
#define curail_event_synchronize(...) \
    curail_event_synchronize_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_elapsed, (start, end, elapsed_ns), curail_event *start,
              curail_event *end, uint64_t *elapsed_ns)
#define curail_event_elapsed(...) curail_event_elapsed_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_on_complete, (event, function, user_data), curail_event *event,
              curail_callback function, void *user_data)
#define curail_event_on_complete(...) \
    curail_event_on_complete_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_event_create_descriptor, (event, descriptor), curail_event *event,
              int *descriptor)
#define curail_event_create_descriptor(...) \
    curail_event_create_descriptor_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_create, (context, size, options, buffer), curail_context *context,
              size_t size, const curail_buffer_options *options, curail_buffer **buffer)
#define curail_buffer_create(...) curail_buffer_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_create_pitched, (context, width, rows, options, pitch, buffer),
              curail_context *context, size_t width, size_t rows,
              const curail_buffer_options *options, size_t *pitch, curail_buffer **buffer)
#define curail_buffer_create_pitched(...) \
    curail_buffer_create_pitched_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_create_opaque, (context, parts, release, user_data, buffer),
              curail_context *context, size_t parts, curail_release_hook release, void *user_data,
              curail_buffer **buffer)
#define curail_buffer_create_opaque(...) \
    curail_buffer_create_opaque_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_register, (context, pointer, size, release, user_data, buffer),
              curail_context *context, void *pointer, size_t size, curail_release_hook release,
              void *user_data, curail_buffer **buffer)
#define curail_buffer_register(...) curail_buffer_register_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_range_synchronize, (range, access, timeout_ns, mode), curail_range range,
              curail_access access, uint64_t timeout_ns, curail_wait_mode mode)
#define curail_range_synchronize(...) \
    curail_range_synchronize_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_create_array, (context, shape, buffer), curail_context *context,
              const curail_array_options *shape, curail_buffer **buffer)
#define curail_buffer_create_array(...) \
    curail_buffer_create_array_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_texture_create, (over, options, texture), curail_range over,
              const curail_texture_options *options, curail_texture **texture)
#define curail_texture_create(...) curail_texture_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_surface_create, (over, surface), curail_range over, curail_surface **surface)
#define curail_surface_create(...) curail_surface_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload, (stream, target, source, size), curail_stream *stream,
              curail_range target, const void *source, size_t size)
#define curail_upload(...) curail_upload_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download, (stream, target, size, source), curail_stream *stream, void *target,
              size_t size, curail_range source)
#define curail_download(...) curail_download_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_copy, (stream, target, source), curail_stream *stream, curail_range target,
              curail_range source)
#define curail_copy(...) curail_copy_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_snapshot, (stream, target, source), curail_stream *stream,
              curail_range target, curail_range source)
#define curail_snapshot(...) curail_snapshot_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_fill, (stream, target, value, size), curail_stream *stream,
              curail_range target, const void *value, size_t size)
#define curail_fill(...) curail_fill_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload_2d, (stream, target, source, size, rect), curail_stream *stream,
              curail_range target, const void *source, size_t size, const curail_rect *rect)
#define curail_upload_2d(...) curail_upload_2d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_2d, (stream, target, size, source, rect), curail_stream *stream,
              void *target, size_t size, curail_range source, const curail_rect *rect)
#define curail_download_2d(...) curail_download_2d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_copy_2d, (stream, target, source, rect), curail_stream *stream,
              curail_range target, curail_range source, const curail_rect *rect)
#define curail_copy_2d(...) curail_copy_2d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload_3d, (stream, target, source, size, volume), curail_stream *stream,
              curail_range target, const void *source, size_t size, const curail_volume *volume)
#define curail_upload_3d(...) curail_upload_3d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_3d, (stream, target, size, source, volume), curail_stream *stream,
              void *target, size_t size, curail_range source, const curail_volume *volume)
#define curail_download_3d(...) curail_download_3d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_copy_3d, (stream, target, source, volume), curail_stream *stream,
              curail_range target, curail_range source, const curail_volume *volume)
#define curail_copy_3d(...) curail_copy_3d_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload_batch, (stream, items, count), curail_stream *stream,
              const curail_upload_item *items, size_t count)
#define curail_upload_batch(...) curail_upload_batch_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_batch, (stream, items, count), curail_stream *stream,
              const curail_download_item *items, size_t count)
#define curail_download_batch(...) curail_download_batch_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_copy_batch, (stream, items, count), curail_stream *stream,
              const curail_copy_item *items, size_t count)
#define curail_copy_batch(...) curail_copy_batch_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload_file, (stream, path, items, count), curail_stream *stream,
              const char *path, const curail_file_item *items, size_t count)
#define curail_upload_file(...) curail_upload_file_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_file, (stream, path, items, count), curail_stream *stream,
              const char *path, const curail_file_item *items, size_t count)
#define curail_download_file(...) curail_download_file_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_map, (range, access, timeout_ns, view), curail_range range,
              curail_access access, uint64_t timeout_ns, curail_view *view)
#define curail_map(...) curail_map_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_unmap, (view), curail_view view)
#define curail_unmap(...) curail_unmap_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_upload_async, (stream, target, source, size, function, user_data),
              curail_stream *stream, curail_range target, const void *source, size_t size,
              curail_callback function, void *user_data)
#define curail_upload_async(...) curail_upload_async_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_async, (stream, target, size, source, function, user_data),
              curail_stream *stream, void *target, size_t size, curail_range source,
              curail_callback function, void *user_data)
#define curail_download_async(...) curail_download_async_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_download_later, (stream, target, size, source, pending),
              curail_stream *stream, void *target, size_t size, curail_range source,
              curail_pending_download **pending)
#define curail_download_later(...) curail_download_later_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pending_download_wait, (pending, timeout_ns),
              curail_pending_download *pending, uint64_t timeout_ns)
#define curail_pending_download_wait(...) \
    curail_pending_download_wait_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_map_async, (range, access, function, user_data), curail_range range,
              curail_access access, curail_view_callback function, void *user_data)
#define curail_map_async(...) curail_map_async_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_attach, (stream, buffer, to), curail_stream *stream, curail_buffer *buffer,
              curail_attachment to)
#define curail_attach(...) curail_attach_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_prefetch, (stream, range, location, applied), curail_stream *stream,
              curail_range range, int location, bool *applied)
#define curail_prefetch(...) curail_prefetch_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_advise, (range, advice, location, applied), curail_range range,
              curail_advice advice, int location, bool *applied)
#define curail_advise(...) curail_advise_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_launch, (stream, kernel, config, args, count), curail_stream *stream,
              curail_kernel *kernel, const curail_launch_config *config, const curail_arg *args,
              size_t count)
#define curail_launch(...) curail_launch_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_launch_raw, (stream, raw, config, args, count), curail_stream *stream,
              struct CUfunc_st *raw, const curail_launch_config *config, const curail_arg *args,
              size_t count)
#define curail_launch_raw(...) curail_launch_raw_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_scope_begin, (stream, uses, count, scope), curail_stream *stream,
              const curail_use *uses, size_t count, curail_scope **scope)
#define curail_scope_begin(...) curail_scope_begin_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_enter, (context, scope), curail_context *context,
              curail_scope **scope)
#define curail_context_enter(...) curail_context_enter_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_scope_end, (scope), curail_scope *scope)
#define curail_scope_end(...) curail_scope_end_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pipeline_create, (context, input_size, output_size, options, pipeline),
              curail_context *context, size_t input_size, size_t output_size,
              const curail_pipeline_options *options, curail_pipeline **pipeline)
#define curail_pipeline_create(...) curail_pipeline_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pipeline_acquire, (pipeline, timeout_ns, slot), curail_pipeline *pipeline,
              uint64_t timeout_ns, curail_slot *slot)
#define curail_pipeline_acquire(...) curail_pipeline_acquire_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_upload, (slot, source, size), curail_slot slot, const void *source,
              size_t size)
#define curail_slot_upload(...) curail_slot_upload_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_upload_planes, (slot, planes, count), curail_slot slot,
              const curail_plane *planes, size_t count)
#define curail_slot_upload_planes(...) \
    curail_slot_upload_planes_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_map, (slot, timeout_ns, view), curail_slot slot, uint64_t timeout_ns,
              curail_view *view)
#define curail_slot_map(...) curail_slot_map_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_upload_mapped, (slot, size), curail_slot slot, size_t size)
#define curail_slot_upload_mapped(...) \
    curail_slot_upload_mapped_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_submit, (slot, size), curail_slot slot, size_t size)
#define curail_slot_submit(...) curail_slot_submit_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_slot_cancel, (slot), curail_slot slot)
#define curail_slot_cancel(...) curail_slot_cancel_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pipeline_receive, (pipeline, target, size, timeout_ns, received),
              curail_pipeline *pipeline, void *target, size_t size, uint64_t timeout_ns,
              size_t *received)
#define curail_pipeline_receive(...) curail_pipeline_receive_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pipeline_receive_mapped, (pipeline, timeout_ns, view),
              curail_pipeline *pipeline, uint64_t timeout_ns, curail_view *view)
#define curail_pipeline_receive_mapped(...) \
    curail_pipeline_receive_mapped_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_pipeline_close, (pipeline), curail_pipeline *pipeline)
#define curail_pipeline_close(...) curail_pipeline_close_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_process, (context, input, input_size, output, output_size, items, work, user_data),
              curail_context *context, const void *input, size_t input_size, void *output,
              size_t output_size, size_t items, curail_chunk_function work, void *user_data)
#define curail_process(...) curail_process_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_capture_begin, (streams, count, capture), curail_stream *const *streams,
              size_t count, curail_capture **capture)
#define curail_capture_begin(...) curail_capture_begin_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_capture_end, (capture, graph), curail_capture *capture, curail_graph **graph)
#define curail_capture_end(...) curail_capture_end_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_capture_update, (capture, graph, in_place), curail_capture *capture,
              curail_graph *graph, bool *in_place)
#define curail_capture_update(...) curail_capture_update_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_capture_cancel, (capture), curail_capture *capture)
#define curail_capture_cancel(...) curail_capture_cancel_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_replay, (stream, graph), curail_stream *stream, curail_graph *graph)
#define curail_replay(...) curail_replay_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_tensor_import, (stream, tensor, form, layout, buffer), curail_stream *stream,
              void *tensor, curail_dlpack_form form, curail_tensor_layout *layout,
              curail_buffer **buffer)
#define curail_tensor_import(...) curail_tensor_import_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_tensor_export, (stream, range, layout, form, tensor), curail_stream *stream,
              curail_range range, const curail_tensor_layout *layout, curail_dlpack_form form,
              void **tensor)
#define curail_tensor_export(...) curail_tensor_export_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_external_memory_import, (context, description, memory),
              curail_context *context, const curail_memory_import *description,
              curail_external_memory **memory)
#define curail_external_memory_import(...) \
    curail_external_memory_import_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_external_memory_register_gl, (context, name, target, access, memory),
              curail_context *context, uint32_t name, uint32_t target, curail_access access,
              curail_external_memory **memory)
#define curail_external_memory_register_gl(...) \
    curail_external_memory_register_gl_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_external_memory_register_egl, (context, image, chroma_pitch, release, user_data, memory),
              curail_context *context, void *image, size_t chroma_pitch,
              curail_release_hook release, void *user_data, curail_external_memory **memory)
#define curail_external_memory_register_egl(...) \
    curail_external_memory_register_egl_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_external_semaphore_import, (context, handle_type, handle, semaphore),
              curail_context *context, curail_semaphore_handle_type handle_type, ptrdiff_t handle,
              curail_external_semaphore **semaphore)
#define curail_external_semaphore_import(...) \
    curail_external_semaphore_import_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_acquire, (stream, memories, count, semaphore, value), curail_stream *stream,
              curail_external_memory *const *memories, size_t count,
              curail_external_semaphore *semaphore, uint64_t value)
#define curail_acquire(...) curail_acquire_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_release, (stream, memories, count, semaphore, value), curail_stream *stream,
              curail_external_memory *const *memories, size_t count,
              curail_external_semaphore *semaphore, uint64_t value)
#define curail_release(...) curail_release_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_export, (buffer, descriptor), curail_buffer *buffer, int *descriptor)
#define curail_buffer_export(...) curail_buffer_export_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_import, (context, descriptor, size, buffer), curail_context *context,
              int descriptor, size_t size, curail_buffer **buffer)
#define curail_buffer_import(...) curail_buffer_import_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_export_ipc, (range, handle), curail_range range,
              curail_ipc_handle *handle)
#define curail_buffer_export_ipc(...) \
    curail_buffer_export_ipc_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_buffer_import_ipc, (context, handle, buffer), curail_context *context,
              const curail_ipc_handle *handle, curail_buffer **buffer)
#define curail_buffer_import_ipc(...) \
    curail_buffer_import_ipc_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_create, (context, path, slot_size, options, publisher),
              curail_context *context, const char *path, size_t slot_size,
              const curail_publisher_options *options, curail_publisher **publisher)
#define curail_publisher_create(...) curail_publisher_create_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_close, (publisher, timeout_ns), curail_publisher *publisher,
              uint64_t timeout_ns)
#define curail_publisher_close(...) curail_publisher_close_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_wait_for_subscribers, (publisher, count, timeout_ns),
              curail_publisher *publisher, size_t count, uint64_t timeout_ns)
#define curail_publisher_wait_for_subscribers(...) \
    curail_publisher_wait_for_subscribers_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_acquire, (publisher, timeout_ns, slot), curail_publisher *publisher,
              uint64_t timeout_ns, curail_buffer **slot)
#define curail_publisher_acquire(...) \
    curail_publisher_acquire_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_publish, (publisher, slot, size, timestamp, metadata, metadata_size),
              curail_publisher *publisher, curail_buffer *slot, size_t size, uint64_t timestamp,
              const void *metadata, size_t metadata_size)
#define curail_publisher_publish(...) \
    curail_publisher_publish_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_publisher_cancel, (publisher, slot), curail_publisher *publisher,
              curail_buffer *slot)
#define curail_publisher_cancel(...) curail_publisher_cancel_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_subscriber_connect, (context, path, delivery, timeout_ns, subscriber),
              curail_context *context, const char *path, curail_delivery delivery,
              uint64_t timeout_ns, curail_subscriber **subscriber)
#define curail_subscriber_connect(...) \
    curail_subscriber_connect_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_subscriber_connect_to_user, (context, path, user, delivery, timeout_ns, subscriber),
              curail_context *context, const char *path, uint32_t user, curail_delivery delivery,
              uint64_t timeout_ns, curail_subscriber **subscriber)
#define curail_subscriber_connect_to_user(...) \
    curail_subscriber_connect_to_user_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_subscriber_receive, (subscriber, timeout_ns, frame),
              curail_subscriber *subscriber, uint64_t timeout_ns, curail_frame *frame)
#define curail_subscriber_receive(...) \
    curail_subscriber_receive_at_(__FILE__, __LINE__, __VA_ARGS__)

CURAIL_SITED_(curail_context_of, (object, context), const void *object, curail_context **context)
#define curail_context_of(...) curail_context_of_at_(__FILE__, __LINE__, __VA_ARGS__)

#undef CURAIL_SITED_
#endif /* CURAIL_NO_CALL_SITES */

#endif /* CURAIL_H */
