/* curail: streams, events and memory over the CUDA driver API, ordered by the bytes they touch.
 *
 * Say which memory each piece of work reads and writes. The result always equals that of running
 * the calls one by one, in the order they were made, whatever streams and threads they use.
 *
 * This header is C99 and C++11, and needs no CUDA header. `make header` generates it from src/capi.
 *
 * Errors
 *   A call returns a curail_status, and curail_error_message() explains a failure. Outputs come
 *   last, and are written only on success. Pointers may be NULL only where that is stated.
 *
 * Handles
 *   A handle that a call gives you is yours to destroy, unless its doc says otherwise. Destroy
 *   them in any order: an object lives on while other objects, calls or queued work use it.
 *   Destroying NULL does nothing. Using a handle that is NULL, destroyed or of another type gives
 *   CURAIL_ERROR_INVALID_HANDLE. The driver's handles come in through a _borrow, and go out
 *   through a _get_raw; curail never destroys what it has borrowed.
 *
 * Structs
 *   One that begins with struct_size can grow: zero it, and set that field to its sizeof, also
 *   when a call is to fill it. A zero option means the default, and NULL options all defaults.
 *   Reserved fields must be zero. Sizes and offsets are in bytes, and text is UTF-8. No call keeps
 *   a pointer to its arguments, except to borrowed memory and a callback's user_data.
 *
 * Blocking
 *   A call waits for the GPU only if its comment says that it blocks. Destroying does not block,
 *   except for memory that was registered without a release hook. The first call that needs the
 *   driver loads it. Any call that queues work can be held up by a full driver queue, or by another
 *   thread's upload or download of the same bytes. If a buffer has a busy timeout, the call can also
 *   be held up by another thread's scope or map of that buffer.
 *
 *   A timeout_ns that runs out gives CURAIL_ERROR_TIMEOUT, or CURAIL_ERROR_BUSY if it
 *   was CURAIL_TRY; the work goes on.
 *
 * Threads
 *   Any thread may use or destroy any handle, also at the same time as others, and from a static
 *   destructor. Only a scope, and a borrowed per-thread stream, belong to one thread. No call but
 *   those that begin and end a scope changes the thread's current context. In the child of a fork
 *   made after CUDA had started, calls give CURAIL_ERROR_FORKED, and releasing does nothing.
 *
 * Callbacks
 *   A callback runs exactly once if the call that registered it succeeded, unless the process
 *   exits first, and never if that call failed. It must return, and not throw or longjmp.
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

/** In a range's `flags`: it is all of its buffer. */
#define CURAIL_RANGE_WHOLE 1

/** As a `location`, which is otherwise a device's ordinal: the host's memory. */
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
    /** A try found work unfinished, or an open map or scope holds the bytes. */
    CURAIL_ERROR_BUSY = 1,
    /** The wait's time ran out. The work goes on. */
    CURAIL_ERROR_TIMEOUT = 2,
    /** The pipeline is closed and has nothing more to give. */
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
    /** No kernel or driver function has that name. */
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
    /** curail has a bug, which the call has survived. */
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

/** Where bytes are. */
enum curail_memory_kind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** On the GPU. It cannot be mapped. */
    CURAIL_MEMORY_DEVICE = 0,
    /** Page-locked on the host, where copies and kernels reach it. */
    CURAIL_MEMORY_PINNED = 1,
    /** Pinned, and not cached by the CPU: quick to write in order, very slow to read. */
    CURAIL_MEMORY_WRITE_COMBINED = 2,
    /** At one address for the host and the GPU, and moved by the driver. */
    CURAIL_MEMORY_MANAGED = 3,
    /** Nowhere: the buffer only orders work. See `curail_buffer_create_opaque`. */
    CURAIL_MEMORY_OPAQUE = 4,
    /** In pageable memory, or none that the driver knows. Only `curail_inspect_pointer` says so. */
    CURAIL_MEMORY_ORDINARY = 5,
    /** On the GPU, laid out for textures, and so without an address. See `curail_buffer_create_array`. */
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
    /** Only reads them. Readers run together. */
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
 * What a buffer that the host maps is for. curail picks the kind of memory that suits the device,
 * and `curail_buffer_get_info` tells which.
 */
enum curail_purpose
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** None is given: the kind decides. */
    CURAIL_PURPOSE_NONE = 0,
    /** The host writes it, and it is copied to the GPU. Pinned where the CPU caches that. */
    CURAIL_PURPOSE_UPLOAD = 1,
    /** Results are copied into it, and the host reads them. Pinned where the CPU caches that. */
    CURAIL_PURPOSE_READBACK = 2,
    /** The host and kernels both work on it in place. Managed where there is such memory. */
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
    /** curail inserts the waits and attachments that are needed, and no others. */
    CURAIL_POLICY_AUTOMATIC = 0,
    /**
     * curail inserts nothing, and a map does not wait. The race check reports what is missing.
     * Destroying the buffer in flight is still safe.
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

/** How uploads of 64 MiB and more write their staging. Which is faster depends on the machine. */
enum curail_upload_method
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Those of 256 MiB and more, and `curail_process`, use whichever they measure to be faster. Shorter
     * ones stream.
     */
    CURAIL_UPLOAD_AUTOMATIC = 0,
    /**
     * With stores that go past the CPU's cache. It takes the least CPU time, but each byte crosses the
     * memory bus three times.
     */
    CURAIL_UPLOAD_STREAMING = 1,
    /**
     * With plain stores, so that the GPU can read staging out of a large cache. A plain upload or a file
     * still streams its last chunks, up to 32 MiB.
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
    /** It is mostly read, so each reader may keep a copy. */
    CURAIL_ADVICE_READ_MOSTLY = 1,
    /** Undoes that. */
    CURAIL_ADVICE_UNSET_READ_MOSTLY = 2,
    /** It should stay at the location. */
    CURAIL_ADVICE_PREFERRED_LOCATION = 3,
    /** Undoes that. */
    CURAIL_ADVICE_UNSET_PREFERRED_LOCATION = 4,
    /** It should always be reachable from the location without a fault. */
    CURAIL_ADVICE_ACCESSED_BY = 5,
    /** Undoes that, for the location. */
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
    /** The address of `memory`. */
    CURAIL_ARG_POINTER = 1,
    /**
     * The `size` bytes at `value`, which are copied at the launch. If they hold an address within a
     * live buffer, as a struct with a pointer does, the launch counts as writing all of that buffer.
     * To declare less, add a `CURAIL_ARG_INDIRECT` for the buffer, which then counts instead.
     */
    CURAIL_ARG_VALUE = 2,
    /**
     * No parameter, but `memory` that the kernel reaches in another way: through a table of
     * pointers or a structure, or as a variable of its module.
     */
    CURAIL_ARG_INDIRECT = 3,
    /** The texture object of the `curail_texture` in `value`. */
    CURAIL_ARG_TEXTURE = 4,
    /** The surface object of the `curail_surface` in `value`. Of `memory`, only the access counts. */
    CURAIL_ARG_SURFACE = 5,
    /**
     * The `size` bytes at `value`, which are copied but not searched for addresses. You order the
     * memory that they point to, and keep it alive.
     */
    CURAIL_ARG_UNORDERED = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_arg_kind curail_arg_kind;
#else
typedef uint32_t curail_arg_kind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Which frames a subscriber gets. */
enum curail_delivery
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /** All of them, in order. When it falls behind by the whole ring, the publisher waits. */
    CURAIL_DELIVER_EVERY = 0,
    /** The newest. It never holds the publisher back, and is told how many it has missed. */
    CURAIL_DELIVER_LATEST = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum curail_delivery curail_delivery;
#else
typedef uint32_t curail_delivery;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/** Memory whose work orders itself. Calls name its bytes with a `curail_range`. */
typedef struct curail_buffer curail_buffer;

/**
 * Records the calls made on some streams into a graph, instead of running them.
 *
 * Copies, fills, launches, scopes and events can be captured, and the waits between them become
 * edges. Uploads, downloads, host functions and prefetches give `CURAIL_ERROR_CAPTURE`, as do maps
 * and allocations on the thread that began the capture; it stays usable.
 */
typedef struct curail_capture curail_capture;

/**
 * A driver context, with the pools and staging memory that curail keeps in it.
 *
 * Handles to the same driver context share all of that.
 */
typedef struct curail_context curail_context;

/** The point that a stream's work had reached when it was recorded. It is never recorded again. */
typedef struct curail_event curail_event;

/** Captured work, ready to replay. It keeps its buffers, textures and kernels alive. */
typedef struct curail_graph curail_graph;

/** A kernel, ready to launch. Its label starts as its name. */
typedef struct curail_kernel curail_kernel;

/** Loaded GPU code. */
typedef struct curail_module curail_module;

/**
 * A bounded ring of slots that overlaps the upload, the work and the download of frames.
 *
 * Acquire a slot, upload a frame to it, queue work on its buffers, and submit it. Results are
 * received in the order of acquiring, by the same thread or another. In steady state nothing is
 * allocated.
 */
typedef struct curail_pipeline curail_pipeline;

/** Gives frames in device memory to subscribers in other processes, with no copy and no event to place. */
typedef struct curail_publisher curail_publisher;

/**
 * A stretch of one thread's calls to other libraries, with a context current.
 *
 * Scopes nest, and each ends on the thread that began it.
 */
typedef struct curail_scope curail_scope;

/**
 * A queue of GPU work.
 *
 * Work on different streams runs together unless it touches the same bytes, and then in the order
 * of the calls.
 */
typedef struct curail_stream curail_stream;

/** Gets frames from a publisher in another process on the same GPU. */
typedef struct curail_subscriber curail_subscriber;

/**
 * Lets kernels read and write an array, which it keeps alive. Pass it with `curail_in_surface` or
 * `curail_out_surface`.
 */
typedef struct curail_surface curail_surface;

/** Lets kernels sample a buffer, which it keeps alive. Pass it with `curail_in_texture`. */
typedef struct curail_texture curail_texture;

/** The driver that is loaded. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Its file. The string lives for ever. */
    const char *path;
    /** The newest CUDA version that it supports, as 1000 * major + 10 * minor. */
    int version;
    /** Whether it is curail's simulator, whose timings mean nothing. */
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
    /** With one, uploads and downloads cannot overlap each other. */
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
    /** Whether atomics of the CPU and the GPU on the same host memory agree. */
    bool host_atomics;
    /** Whether existing host memory can be registered. */
    bool host_registration;
    /** Whether the driver has stream-ordered pools for this device. */
    bool memory_pools;
    /** Whether the CPU caches pinned memory. It does not on Tegra before Xavier. */
    bool pinned_memory_cached;
} curail_device_info;

/** How to open a context. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * `CU_CTX_*` flags. With zero, a primary context keeps those that it has. FFmpeg shares the
     * primary context only if they are exactly `CU_CTX_SCHED_BLOCKING_SYNC`.
     */
    uint32_t flags;
    /**
     * Matters only to `curail_context_primary`, and only when `flags` is zero, since other flags
     * are always required. Not zero: the context must have no flags, instead of keeping its own.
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
     * Not zero: curail's own copy kernels are loaded. They are not if the driver cannot compile
     * PTX. Everything works without them, but batches and wide fills are slower, and the driver
     * blocks in a copy between two pinned buffers, or of managed memory that prefers the host.
     */
    uint32_t has_copy_kernels;
} curail_context_info;

/** The state of one of a context's pools. Sizes are in bytes, after rounding. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Held by live buffers. */
    size_t in_use;
    /**
     * Released, and waiting for its work or for a quiet device. For pinned memory, that includes
     * staging and registered memory.
     */
    size_t pending;
    /** Ready for reuse. What is over the cap is waiting to be freed. */
    size_t cached;
    /** How much may stay cached. */
    size_t cap;
    /** Allocations that the pool served by itself. */
    uint64_t hits;
    /** Allocations that went to the driver. */
    uint64_t misses;
    /**
     * Whether the driver frees the memory in stream order, so that it can be given back while
     * kernels run.
     */
    bool stream_ordered;
    /**
     * How many of the driver's blocking frees have been put off. For device memory, that includes
     * the unloading of modules.
     */
    size_t deferred_frees;
} curail_pool_stats;

/** How a context has moved pageable memory. Sizes are in bytes. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** The pinned memory that is held now. */
    size_t held;
    /** The most that will be held. */
    size_t limit;
    /** Moved through it so far. */
    uint64_t staged;
    /** Moved without it, as memory that was pinned already is. */
    uint64_t direct;
    /** How much of `staged` the driver had to stage again, for want of pinned memory. */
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
    /** Not zero: the stream and the legacy default stream wait for each other. */
    uint32_t blocking;
} curail_stream_options;

/**
 * Some bytes of a buffer, from `curail_whole` or `curail_part`. Work on disjoint ranges runs
 * together.
 */
typedef struct {
    /** The buffer. */
    curail_buffer *buffer;
    /** The first byte. */
    size_t offset;
    /** The number of bytes. */
    size_t size;
    /** Zero; or `CURAIL_RANGE_WHOLE`, with `offset` and `size` zero. Other bits are reserved. */
    uint64_t flags;
} curail_range;

/** Says that some work touches a range, from `curail_reads` or `curail_writes`. */
typedef struct {
    /** The bytes. */
    curail_range range;
    /** What is done to them. */
    curail_access access;
    /** Zero. */
    uint32_t reserved;
} curail_use;

/** Hears how some work ended. After a failure, `curail_error_message` has its text. */
typedef void (*curail_callback)(curail_status status, void *user_data);

/** What to allocate. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Device memory by default. Leave it zero if you give a purpose. */
    curail_memory_kind kind;
    /** Lets curail pick the kind. */
    curail_purpose purpose;
    /** Not zero: the bytes start as zero. Otherwise they hold anything. */
    uint32_t zeroed;
    /**
     * Not zero: treats managed memory as on a device without concurrent managed access, such as
     * a Jetson, to try that path on any GPU. `CURAIL_FORCE_ATTACH=1` does so for every buffer.
     */
    uint32_t force_attach;
    /**
     * Not zero: makes device memory that `curail_buffer_export` can give to another process, on Linux.
     * It comes in whole granules, of 2 MiB on most devices, and has no pool.
     */
    uint32_t shareable;
    /** Zero. */
    uint32_t reserved;
} curail_buffer_options;

/**
 * Hears that curail has finished with something borrowed: the handle is destroyed, and its last
 * use is over. May be NULL.
 *
 * It runs on a thread of curail's, with the context current. It may call CUDA and curail, but not
 * wait.
 */
typedef void (*curail_release_hook)(void *user_data);

/** Where a buffer is. Its addresses are valid while it lives. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** In bytes. */
    size_t size;
    /** Its address for the GPU. Declare the work that uses it with `curail_scope_begin`. */
    void *device_pointer;
    /**
     * Its address for the CPU, or NULL. Touch it only in a map, or in a host function that
     * declares it.
     */
    void *host_pointer;
    /** The kind of memory. */
    curail_memory_kind kind;
    /** The bytes from one row to the next, if it is pitched or an array, and otherwise zero. */
    size_t pitch;
    /** The driver's `CUarray`, if it is an array, and otherwise NULL. */
    struct CUarray_st *array;
} curail_buffer_info;

/** What a texel is made of. Where an array knows its format, all zeros stand for that one. */
typedef struct {
    /** The type of each number. */
    curail_channel channel;
    /** How many numbers there are: 1, 2 or 4. */
    uint32_t channels;
} curail_format;

/** The array to allocate. Its sizes count texels, and are zero for a dimension that it lacks. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** It must be given. */
    curail_format format;
    /** It must be given. */
    size_t width;
    /** The rows of a 2D or 3D array. */
    size_t height;
    /** The slices of a 3D array. */
    size_t depth;
    /** Makes it a layered array of one or two dimensions. Copies take the layers for slices. */
    size_t layers;
    /** Not zero: the texels start as zero. Otherwise they hold anything. */
    uint32_t zeroed;
    /** Zero. */
    uint32_t reserved;
} curail_array_options;

/**
 * How to make a texture. By default it gives the nearest texel as it is stored, at coordinates that
 * count texels.
 */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** It must be given, except for an array. */
    curail_format format;
    /**
     * Reads a range that is not an array as an image with rows of this many bytes, as a decoder's
     * surface needs. A pitched buffer's own width is the default.
     */
    size_t width;
    /** The image's rows. By default, as many as the range holds. */
    size_t rows;
    /** The image's pitch. By default, a pitched buffer's own, or else the width. */
    size_t pitch;
    /** What lies outside the texture in x, y and z. */
    curail_addressing addressing[3];
    /** Not zero: blends neighbouring texels. The values must be floats, or normalized. */
    uint32_t linear_filter;
    /** Not zero: coordinates run from 0 to 1. */
    uint32_t normalized_coordinates;
    /** Not zero: integers of 8 or 16 bits come as floats from 0 to 1, or from -1 if they are signed. */
    uint32_t normalized_values;
} curail_texture_options;

/**
 * The shape of a 2D copy, in bytes. Each side starts at its first byte.
 *
 * A pitch of zero is that of a pitched buffer or an array, and otherwise the width.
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
 * The shape of a 3D copy, in bytes: slices, each of which is a rectangle.
 *
 * A slice pitch of zero is an array's own. In other memory, the slices' rows then follow each other.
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
    /** The size of both. */
    size_t size;
    /** Zero. */
    uint64_t reserved;
} curail_upload_item;

/** One download of a batch. */
typedef struct {
    /** Pageable memory. */
    void *target;
    /** The size of both. */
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
    /** Where they come from. It is as long. */
    curail_range source;
    /** Zero. */
    uint64_t reserved;
} curail_copy_item;

/** Some bytes of a buffer, and as many of a file. */
typedef struct {
    /** The buffer's bytes. */
    curail_range range;
    /** Where the file's begin. Any offset will do. */
    uint64_t offset;
    /** Zero. */
    uint64_t reserved;
} curail_file_item;

/** Bytes of a buffer that are the host's, until `curail_unmap`. */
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
     * Groups the blocks into clusters of this many, which must divide the grid. It needs compute
     * capability 9.0. All zeros leave it to the kernel, and otherwise a zero counts as 1.
     */
    uint32_t cluster[3];
    /**
     * Not zero: all the blocks run at once, so that they can wait for each other. There may be as
     * many as `curail_kernel_get_occupancy` says.
     */
    uint32_t cooperative;
} curail_launch_config;

/** One argument of a launch, from `curail_in`, `curail_out`, `CURAIL_VALUE` or their like. */
typedef struct {
    /** Which of the other fields count. */
    curail_arg_kind kind;
    /** Zero. */
    uint32_t reserved;
    /** The bytes that the kernel touches, and how. */
    curail_use memory;
    /** Where a value is, or the handle of a texture or a surface. */
    const void *value;
    /** The size of a value. */
    size_t size;
} curail_arg;

/** How well a launch's blocks fit the device. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** How many of the blocks one multiprocessor holds. It is zero if the kernel cannot have them. */
    uint32_t blocks_per_multiprocessor;
    /**
     * How many the whole device holds, in the launch's clusters if it has any. This is the largest
     * cooperative grid.
     */
    uint32_t blocks;
    /** The number of threads in a block that would fill the device best, with as much shared memory. */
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
 * One frame's place in a pipeline, until it is submitted or cancelled. The stream and the buffers
 * are the pipeline's, and go with it.
 */
typedef struct {
    /** The stream for the frame's work, the same for all slots. Any other will do as well. */
    curail_stream *stream;
    /** The device buffer that the frame is uploaded to. */
    curail_buffer *input;
    /** The device buffer that the result is downloaded from. */
    curail_buffer *output;
    /** Which of the pipeline's slots this is, for your own state of each. */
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
    /** Where in the slot's input its first row goes. */
    size_t offset;
    /** Its rows. With a target pitch of zero, they are packed. */
    curail_rect rect;
    /** Zero. */
    uint64_t reserved;
} curail_plane;

/**
 * The part of an array that `curail_process` has on the GPU. It and its handles are curail's, and
 * last until the work function returns. Later versions may add fields.
 */
typedef struct {
    /** The struct's size in this version of the library. */
    size_t struct_size;
    /** The stream for the chunk's work. */
    curail_stream *stream;
    /** The chunk's items and no more, on the device. */
    curail_buffer *input;
    /** Where the work must put all of their results. */
    curail_buffer *output;
    /** Which of the array's items is the chunk's first. */
    size_t first;
    /** The number of items in the chunk. */
    size_t count;
} curail_chunk;

/** Queues the work on one chunk, and returns `CURAIL_OK` or the failure that ends the call. */
typedef curail_status (*curail_chunk_function)(const curail_chunk *chunk, void *user_data);

/** Some bytes of another process's device memory. It is plain data, to be sent in any way. */
typedef struct {
    /** The `cudaIpcMemHandle_t`, which names a whole allocation of the driver's. */
    uint8_t bytes[64];
    /** Where in that allocation the bytes begin. */
    size_t offset;
    /** How many there are. */
    size_t size;
    /** Zero. */
    uint64_t reserved;
} curail_ipc_handle;

/** How to make a publisher. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /**
     * From 2 to 64; 4 by default. The subscribers that take the latest frame can together hold all but
     * two of the slots, or one slot if there are only two. So add a slot for each frame that they keep
     * at once.
     */
    size_t slots;
    /**
     * The permissions of the socket. By default only this user is admitted; 0660 admits the socket's
     * group too, and 0666 every user. Another user's subscriber must name this user, with
     * `curail_subscriber_connect_to_user`. Whoever is admitted can read all of the slots, and could map
     * them for writing.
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
     * Its bytes, which are whole and can only be read. Destroy it at any time: the slot goes back when
     * the work on it is over. It stays valid after the subscriber or the publisher has gone.
     */
    curail_buffer *buffer;
    /** The number of bytes. */
    size_t size;
    /** How many frames the publisher had published before it. */
    uint64_t number;
    /** How many of those came after the last that this subscriber got. */
    uint64_t missed;
    /** As the publisher gave it. */
    uint64_t timestamp;
    /** How many bytes of `metadata` the publisher gave. */
    size_t metadata_size;
    /** Those bytes, and then zeros. */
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

/** What the driver knows of an address. For pageable memory, `device` is -1 and the rest zero. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** Where its allocation starts. */
    void *start;
    /** The size of its allocation. */
    size_t size;
    /**
     * Who allocated or registered it. NULL for memory of a stream-ordered pool, which every
     * context on the device reaches.
     */
    struct CUctx_st *context;
    /** Device, pinned, managed or pageable. */
    curail_memory_kind kind;
    /** The ordinal of the owner's GPU. */
    int device;
    /** Whether `context` is that device's primary context. */
    bool is_primary;
} curail_pointer_info;

/** Two conflicting accesses that nothing orders. Texts are cut short if need be. */
typedef struct {
    /** Set this to the struct's `sizeof`. */
    size_t struct_size;
    /** How often these two calls have raced so far; or zero, as all else is, if there is no race. */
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

/** The library's version, in the form of `CURAIL_VERSION`, which is the header's. */
uint32_t curail_version(void);

/** The name of a status as it is spelled here, or "unknown status". The string lives for ever. */
const char *curail_status_name(curail_status status);

/**
 * This thread's last failure: the operation, the object, the cause and a remedy.
 *
 * Never NULL. The string lives until the thread's next call that returns a status, or its end.
 * A call that succeeds does not clear it.
 */
const char *curail_error_message(void);

/** The driver's `CUresult` in this thread's last failure, or 0 if the driver had no part in it. */
uint32_t curail_error_driver_code(void);

/** Describes the driver. Creates no context. */
curail_status curail_driver_get_info(curail_driver_info *info);

/**
 * The address of a function of the loaded driver, by its exact name, such as "cuMemAlloc_v2".
 *
 * It stays valid for ever. Gives `CURAIL_ERROR_NOT_FOUND` if there is none.
 */
curail_status curail_driver_get_symbol(const char *name, void **address);

/** The number of GPUs. Creates no context. */
curail_status curail_device_count(int *count);

/** Describes the GPU with this ordinal, counted from 0. Creates no context. */
curail_status curail_device_get_info(int device, curail_device_info *info);

/** Reads any `CU_DEVICE_ATTRIBUTE_*`. Creates no context. */
curail_status curail_device_get_attribute(int device, uint32_t attribute, int *value);

/**
 * Opens a device's primary context: the one that the runtime API and most libraries use.
 *
 * Opening a context for the first time blocks while the driver starts it and loads curail's copy
 * kernels, which waits for kernels that are running. Gives `CURAIL_ERROR_WRONG_CONTEXT`, naming
 * both sets, if it is active with other flags than the options ask for.
 */
curail_status curail_context_primary(int device,
                                     const curail_context_options *options,
                                     curail_context **context);

/**
 * Creates a context of its own. Blocks while the driver starts it.
 *
 * Kernels of two contexts never run together, and each context costs hundreds of megabytes, so
 * this is rarely what is wanted.
 */
curail_status curail_context_separate(int device,
                                      const curail_context_options *options,
                                      curail_context **context);

/**
 * Opens someone else's live context, which curail never destroys. Blocks as
 * `curail_context_primary` does.
 *
 * A primary context is retained. Any other must outlive all that curail has in it:
 * `curail_context_close` waits for that. A green context, from `cuCtxFromGreenCtx`, shares buffers
 * and kernels with the primary one.
 */
curail_status curail_context_borrow(struct CUctx_st *raw, curail_context **context);

/**
 * Releases the handle. The context goes in the background, after its last object.
 *
 * In a borrowed context that is not a primary one, cached memory stays until
 * `curail_context_close`, or until the owner destroys the context.
 */
curail_status curail_context_destroy(curail_context *context);

/**
 * Releases the handle, and blocks until all that curail made in the context is gone.
 *
 * Call it before you destroy a borrowed context or reset the device. It times out if other objects
 * keep the context alive, or released buffers are still in flight. The handle is released
 * even then.
 */
curail_status curail_context_close(curail_context *context, uint64_t timeout_ns);

/** The driver's `CUcontext`, valid while the context lives. It stays curail's. */
curail_status curail_context_get_raw(curail_context *context, struct CUctx_st **raw);

/** Says which context this is. */
curail_status curail_context_get_info(curail_context *context, curail_context_info *info);

/** The priorities that streams can have. The most urgent, `greatest`, is the lowest number. */
curail_status curail_context_get_priority_range(curail_context *context, int *least, int *greatest);

/**
 * Lets the kernels and fills of `context` use the device buffers of `peer`, which is on another GPU.
 * It holds one way only, for as long as both contexts are open. Copies do not need it.
 *
 * It may block until running kernels end. Gives `CURAIL_ERROR_UNSUPPORTED`, naming both devices, if
 * the one cannot reach the other.
 */
curail_status curail_context_enable_peer_access(curail_context *context,
                                                curail_context *peer);

/**
 * Blocks until all that is queued in the context so far, by anyone, is done. Before CUDA 12.5, the
 * timeout does not cut short the wait for work that curail has not been told of.
 *
 * Like `cudaDeviceSynchronize`, it breaks another library's capture in the context. While one of
 * curail's is open it gives `CURAIL_ERROR_CAPTURE`, and that one goes on.
 */
curail_status curail_context_synchronize(curail_context *context,
                                         uint64_t timeout_ns,
                                         curail_wait_mode mode);

/**
 * Asks the driver whether the context still works. Never waits for work.
 *
 * Gives `CURAIL_ERROR_FATAL` with the first fault, or `CURAIL_ERROR_CONTEXT_LOST` after a reset.
 */
curail_status curail_context_check_health(curail_context *context);

/**
 * Takes the oldest error that arose in the background, as in a deferred release.
 *
 * `error` becomes its status, or `CURAIL_OK` if there is none, and `curail_error_message` its
 * text. No other call ever gives these errors. The queue keeps the first 64.
 */
curail_status curail_context_take_error(curail_context *context, curail_status *error);

/**
 * Gives all cached and staging memory back to the driver, and makes the frees that were put off.
 *
 * Blocks until running kernels end, and the driver holds up other threads' launches meanwhile.
 */
curail_status curail_context_trim(curail_context *context);

/** The state of the pool for one kind of memory. */
curail_status curail_context_get_pool_stats(curail_context *context,
                                            curail_memory_kind kind,
                                            curail_pool_stats *stats);

/**
 * Sets how many released bytes the pool for one kind of memory keeps.
 *
 * The default is a sixteenth of the device's memory, and at most 1 GiB. Unless the pool is
 * stream-ordered, the excess waits for a quiet device.
 */
curail_status curail_context_set_pool_cap(curail_context *context,
                                          curail_memory_kind kind,
                                          size_t size);

/** How much staging memory the context holds, and what it has moved. */
curail_status curail_context_get_staging_stats(curail_context *context,
                                               curail_staging_stats *stats);

/**
 * Sets the most pinned memory that staging holds: from 16 MiB to 4 GiB, in steps of 8 MiB,
 * rounded down. The default is 64 MiB.
 */
curail_status curail_context_set_staging_limit(curail_context *context, size_t size);

/** Makes a stream, non-blocking by default, from the context's pool if one is idle. */
curail_status curail_stream_create(curail_context *context,
                                   const curail_stream_options *options,
                                   curail_stream **stream);

/**
 * Wraps someone else's stream, which must live until the handle is destroyed.
 *
 * NULL or `CU_STREAM_LEGACY` is the legacy default stream, and `CU_STREAM_PER_THREAD` the calling
 * thread's own, which only that thread may use. Gives `CURAIL_ERROR_WRONG_CONTEXT`, naming both,
 * if the stream belongs to another context. The stream of a green context may be borrowed into
 * the primary one.
 *
 * While its owner captures it, launches, copies, fills and scopes join that graph if all their
 * buffers are under the manual policy. The graph keeps them alive, and you order its replays. Other
 * work gets `CURAIL_ERROR_CAPTURE`.
 */
curail_status curail_stream_borrow(curail_context *context,
                                   struct CUstream_st *raw,
                                   curail_stream **stream);

/** Releases the handle, and lets the stream's work finish. */
curail_status curail_stream_destroy(curail_stream *stream);

/**
 * The driver's `CUstream`, which is a `cudaStream_t` too, valid while the handle lives.
 *
 * Declare the work that you queue on it with `curail_scope_begin`.
 */
curail_status curail_stream_get_raw(curail_stream *stream, struct CUstream_st **raw);

/** Makes later work on `stream` wait for `event`, which may be of another context. */
curail_status curail_stream_wait_event(curail_stream *stream, curail_event *event);

/** Makes later work on `stream` wait for all that is queued on `other` so far. */
curail_status curail_stream_wait_stream(curail_stream *stream, curail_stream *other);

/** Says whether the stream is idle. */
curail_status curail_stream_query(curail_stream *stream, bool *done);

/** Blocks until all that is queued on the stream so far, by anyone, is done. */
curail_status curail_stream_synchronize(curail_stream *stream,
                                        uint64_t timeout_ns,
                                        curail_wait_mode mode);

/**
 * Has the stream call `function` after the work queued so far and all that conflicts with `uses`,
 * and wait for it.
 *
 * It gets the failure if the context faults first. It must not call CUDA or curail, but for
 * `curail_error_message` and the like, nor wait for GPU work, and it may hold up other streams'
 * functions. A callback of `curail_event_on_complete` holds up no stream and may call both, though
 * it may not wait either.
 */
curail_status curail_host_function(curail_stream *stream,
                                   const curail_use *uses,
                                   size_t count,
                                   curail_callback function,
                                   void *user_data);

/** Makes an event that completes when the work queued on `stream` so far has. */
curail_status curail_event_record(curail_stream *stream, curail_event **event);

/** The same, for `curail_event_elapsed`. It costs the GPU a little time. */
curail_status curail_event_record_timed(curail_stream *stream, curail_event **event);

/**
 * Makes a timed event for a library that records it itself, such as TensorRT's input-consumed
 * event. Until that has happened, every wait for it succeeds at once.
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
 * Wait for it, but record it only if it was made unrecorded.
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
 * Such callbacks run one at a time on a thread of curail's. They may call curail, but not wait.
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
 * Allocates `size` bytes, from the context's pool if it can. They are not zeroed by default.
 *
 * Blocks only if memory has run out: it then waits for the work on destroyed buffers, and frees
 * what the pools have cached. A pool that is far over its cap, because the device is never quiet,
 * also frees its excess before it grows.
 */
curail_status curail_buffer_create(curail_context *context,
                                   size_t size,
                                   const curail_buffer_options *options,
                                   curail_buffer **buffer);

/**
 * Allocates `rows` rows of `width` bytes, each aligned as textures and fast 2D copies want.
 * `pitch` becomes the bytes from one row to the next, which 2D copies and textures need not be
 * told. Otherwise as `curail_buffer_create`.
 */
curail_status curail_buffer_create_pitched(curail_context *context,
                                           size_t width,
                                           size_t rows,
                                           const curail_buffer_options *options,
                                           size_t *pitch,
                                           curail_buffer **buffer);

/**
 * Makes a buffer with no memory, which stands for something else in declarations, such as a
 * TensorRT execution context. Its `parts` are ordered apart like bytes, so with none it orders
 * nothing.
 */
curail_status curail_buffer_create_opaque(curail_context *context,
                                          size_t parts,
                                          curail_release_hook release,
                                          void *user_data,
                                          curail_buffer **buffer);

/**
 * Wraps `size` bytes of someone else's device, pinned or managed memory, such as a decoder's
 * surface or a PyTorch tensor. With no bytes, the pointer may be anything, even NULL.
 *
 * The memory must stay valid until `release` is called. Until then, declare all access to it through some
 * buffer. All buffers over the same bytes are ordered against each other, even after some have been
 * destroyed, so a plug-in can borrow its arguments afresh in every call. If `pointer` is within one of
 * curail's own buffers, the new buffer keeps that memory alive.
 *
 * On a device without concurrent managed access, such as a Jetson, someone else's managed memory must be
 * borrowed as a whole allocation. It is attached globally again when curail has finished with it.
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
 * Pins `size` bytes of pageable memory, and wraps them as `curail_buffer_borrow` does. If the
 * pages are read-only, so is the buffer.
 *
 * Blocks while the driver pins the pages. It also waits for running kernels if it must first unpin
 * memory whose buffer has been destroyed: either because that memory overlaps these bytes, or because too
 * much is waiting to be unpinned. Needs the device's `host_registration`.
 *
 * Do not free the memory until it has been unpinned. Unpinning waits for running kernels, and stalls every
 * thread meanwhile. With a `release` hook, curail puts that off until the device is quiet or the context
 * is trimmed, and then calls the hook. With NULL, destroying the buffer blocks until the memory is
 * unpinned. Give a hook if a graph, a texture, a map or another borrow may outlive the handle, since each
 * of those keeps the memory pinned.
 */
curail_status curail_buffer_register(curail_context *context,
                                     void *pointer,
                                     size_t size,
                                     curail_release_hook release,
                                     void *user_data,
                                     curail_buffer **buffer);

/**
 * Releases the handle, even in flight. The memory is reused only when its work and maps are over.
 *
 * Does not block, unless the buffer is from `curail_buffer_register` and has no release hook.
 */
curail_status curail_buffer_destroy(curail_buffer *buffer);

/** The buffer's size, kind, pitch and addresses. */
curail_status curail_buffer_get_info(curail_buffer *buffer, curail_buffer_info *info);

/**
 * Chooses who orders the work on a buffer. Blocks until a zeroed buffer has been zeroed.
 *
 * Work queued under the manual policy stays yours to order, even after a return to the automatic.
 */
curail_status curail_buffer_set_policy(curail_buffer *buffer, curail_policy policy);

/**
 * Lets threads take turns. A call that meets another thread's scope or map on this buffer then waits
 * for that to end. By default, and with `CURAIL_TRY`, it gets `CURAIL_ERROR_BUSY` at once.
 *
 * A call whose time runs out gets `CURAIL_ERROR_TIMEOUT`, and has done nothing. One that meets a scope
 * or map that its own thread began gets `CURAIL_ERROR_WRONG_THREAD`. A map keeps to its own timeout
 * too.
 */
curail_status curail_buffer_set_busy_timeout(curail_buffer *buffer,
                                             uint64_t timeout_ns);

/**
 * Blocks until the work queued so far that conflicts with `access` is done: the range's writers
 * for `CURAIL_READ`, and all its work for `CURAIL_WRITE`. It waits under either policy.
 *
 * Gives `CURAIL_ERROR_BUSY` at once, whatever the timeout, if an open scope conflicts, unless the
 * buffer has a busy timeout.
 */
curail_status curail_range_synchronize(curail_range range,
                                       curail_access access,
                                       uint64_t timeout_ns,
                                       curail_wait_mode mode);

/**
 * Allocates a CUDA array, which kernels reach through a texture or a surface. Blocks as
 * `curail_buffer_create` does.
 *
 * It is a buffer whose bytes are its texels, row by row and slice by slice. So its ranges are filled,
 * copied, uploaded and downloaded like any others, in whole texels, except in batches. Arrays have no
 * pool, and one that is destroyed is freed when the device is quiet.
 */
curail_status curail_buffer_create_array(curail_context *context,
                                         const curail_array_options *shape,
                                         curail_buffer **buffer);

/**
 * Wraps someone else's array of `context`, such as a mapped OpenGL texture's, on the terms of
 * `curail_buffer_borrow`. A `cudaArray_t` is one too. Its format must be `expected`.
 */
curail_status curail_buffer_borrow_array(curail_context *context,
                                         struct CUarray_st *raw,
                                         curail_format expected,
                                         curail_release_hook release,
                                         void *user_data,
                                         curail_buffer **buffer);

/**
 * Makes a texture over all of an array, over the rows of an image, or else over a line of texels for
 * `tex1Dfetch`.
 *
 * The message names the cause if the range is too small or misaligned, or if the device cannot sample
 * this format as the options ask.
 */
curail_status curail_texture_create(curail_range over,
                                    const curail_texture_options *options,
                                    curail_texture **texture);

/**
 * Wraps someone else's texture object, which must live while it is in use. Launches declare `over` for
 * it.
 */
curail_status curail_texture_borrow(curail_range over,
                                    unsigned long long raw,
                                    curail_texture **texture);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_texture_destroy(curail_texture *texture);

/**
 * The driver's handle, which is a `cudaTextureObject_t` too. For work in a scope, declare the buffer,
 * and keep the texture until the scope has ended, or for as long as a graph of it lives.
 */
curail_status curail_texture_get_raw(curail_texture *texture,
                                     unsigned long long *raw);

/** Makes a surface over all of an array. */
curail_status curail_surface_create(curail_range over, curail_surface **surface);

/**
 * Wraps someone else's surface object, which must live while it is in use. Launches declare `over` for
 * it.
 */
curail_status curail_surface_borrow(curail_range over,
                                    unsigned long long raw,
                                    curail_surface **surface);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_surface_destroy(curail_surface *surface);

/**
 * The driver's handle, which is a `cudaSurfaceObject_t` too. For work in a scope, declare the buffer,
 * and keep the surface until the scope has ended, or for as long as a graph of it lives.
 */
curail_status curail_surface_get_raw(curail_surface *surface,
                                     unsigned long long *raw);

/**
 * Copies pageable memory into `target`, which must be as long, in stream order.
 *
 * When it returns, `source` has been read and all of the copy is queued. Blocks while staging is
 * full; or, if `source` is pinned already and so skips staging, until the copy is done.
 */
curail_status curail_upload(curail_stream *stream,
                            curail_range target,
                            const void *source,
                            size_t size);

/**
 * Copies `source` into pageable memory, which must be as long, in stream order. Blocks until the
 * bytes have landed.
 */
curail_status curail_download(curail_stream *stream,
                              void *target,
                              size_t size,
                              curail_range source);

/**
 * Copies `source` to `target`, which must be as long and not overlap it. They may be of any kinds
 * of memory, and on different devices.
 */
curail_status curail_copy(curail_stream *stream, curail_range target, curail_range source);

/**
 * Copies `source` as it is when the stream gets there, without waiting for its writers or making
 * later ones wait: to watch a long kernel's progress. `target` is ordered as usual.
 *
 * A map for writing still has the bytes to itself: it waits for a snapshot, and a snapshot under
 * it gets `CURAIL_ERROR_BUSY`.
 */
curail_status curail_snapshot(curail_stream *stream, curail_range target, curail_range source);

/**
 * Repeats the `size` bytes at `value` all over `target`, which must hold a whole number of them.
 *
 * A value has up to 256 bytes.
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
 * Downloads rows, which must fit in the `size` bytes at `target` and in `source`, and leaves the
 * bytes between them alone. Blocks until they have landed.
 */
curail_status curail_download_2d(curail_stream *stream,
                                 void *target,
                                 size_t size,
                                 curail_range source,
                                 const curail_rect *rect);

/**
 * Copies rows, which must fit in both ranges. Otherwise as `curail_copy`.
 *
 * In all 2D calls, a gap between rows that is narrower than 512 bytes and than the rows is taken
 * for padding, and counts as touched.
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
 * Copies slices of rows. Otherwise as `curail_copy_2d`.
 *
 * In all 3D calls, more than 1,024 slices with gaps count as touching all that lies between them.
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
 * Makes many downloads, much faster than one by one. Blocks until all the bytes have landed.
 *
 * If two targets overlap, nothing is copied.
 */
curail_status curail_download_batch(curail_stream *stream,
                                    const curail_download_item *items,
                                    size_t count);

/**
 * Makes many copies. Blocks only while staging, which holds the table of copies, is full.
 *
 * If a target overlaps another target or any source, nothing is copied.
 */
curail_status curail_copy_batch(curail_stream *stream, const curail_copy_item *items, size_t count);

/**
 * Fills each range from the file. Blocks until the file has been read, and as `curail_upload` does. It
 * takes no memory but staging.
 *
 * If the file is too short, or two ranges overlap, nothing is copied. If reading fails on the way, the
 * ranges are partly written. The message of a `CURAIL_ERROR_IO` names the file.
 */
curail_status curail_upload_file(curail_stream *stream,
                                 const char *path,
                                 const curail_file_item *items,
                                 size_t count);

/**
 * Writes each range to the file, which is made if it is missing, and whose other bytes stay as they
 * are. Blocks until the system has all the bytes, but not until they are on the disk.
 *
 * If two items overlap in the file, nothing is written. If writing fails on the way, as on a full disk,
 * the file is partly written. The message of a `CURAIL_ERROR_IO` names the file.
 */
curail_status curail_download_file(curail_stream *stream,
                                   const char *path,
                                   const curail_file_item *items,
                                   size_t count);

/**
 * Lets the host read or write a range. Blocks until the work that conflicts is done, and no other.
 *
 * Until the view is unmapped, work and maps that conflict with it get `CURAIL_ERROR_BUSY`, as this
 * call does at once if another map or an open scope conflicts, unless the buffer has a busy timeout.
 * Device memory cannot be mapped. Without concurrent managed access, a map of managed memory takes
 * the whole buffer, and waits for every use of it.
 */
curail_status curail_map(curail_range range,
                         curail_access access,
                         uint64_t timeout_ns,
                         curail_view *view);

/** Ends a map, on any thread. A view that is all zero is passed over. */
curail_status curail_unmap(curail_view view);

/**
 * Starts an upload, and does not wait for GPU work. `function` is called when `curail_upload` would have
 * returned: `source` has been read, and all of the copy is queued. Until then you must not change or free
 * `source`, and must keep a borrowed stream alive. The rules for `function` are those of
 * `curail_event_on_complete`.
 *
 * The upload has its place in the order from this call. Until the callback, a call that conflicts with
 * the upload waits for the bytes to reach the GPU, and a wait for the stream does not cover the upload.
 *
 * The bytes rest in temporary device memory until the stream copies them to `target`. If device memory
 * runs out, or the stream has several hundred unfinished operations, the upload pauses until the stream
 * has caught up.
 */
curail_status curail_upload_async(curail_stream *stream,
                                  curail_range target,
                                  const void *source,
                                  size_t size,
                                  curail_callback function,
                                  void *user_data);

/**
 * Starts a download, and does not wait for GPU work. `function` is called once the bytes are in `target`,
 * which you must not touch until then. The rules for `function` are those of `curail_event_on_complete`.
 *
 * The download stands in the order exactly as a `curail_copy` made now would, so later work may
 * overwrite `source` at once. That takes temporary device memory of the same size. If there is none, the
 * call blocks until earlier transfers have released theirs.
 */
curail_status curail_download_async(curail_stream *stream,
                                    void *target,
                                    size_t size,
                                    curail_range source,
                                    curail_callback function,
                                    void *user_data);

/**
 * Starts a `curail_map`, and does not block. `function` receives the view, under the rules of
 * `curail_event_on_complete`.
 *
 * The map has its place in the order from this call: it sees all earlier work, and later work that
 * conflicts with it gets `CURAIL_ERROR_BUSY`. This call gives `CURAIL_ERROR_BUSY` itself if another map
 * or an open scope conflicts, even if the buffer has a busy timeout.
 */
curail_status curail_map_async(curail_range range,
                               curail_access access,
                               curail_view_callback function,
                               void *user_data);

/**
 * Sets how many threads help with the process's uploads and downloads, up to 64.
 *
 * They start on first use and sleep when idle. With zero, each transfer's own thread copies. The
 * default is `CURAIL_THREADS`, or else follows from the number of cores.
 */
curail_status curail_set_transfer_threads(size_t count);

/** How many threads help with uploads and downloads. */
curail_status curail_get_transfer_threads(size_t *count);

/**
 * Fixes the method of the process's long uploads, or leaves it to them. The default is
 * `CURAIL_UPLOAD_METHOD`, or else automatic.
 */
curail_status curail_set_upload_method(curail_upload_method method);

/** The method that long uploads are using now, which is never `CURAIL_UPLOAD_AUTOMATIC`. */
curail_status curail_get_upload_method(curail_upload_method *method);

/**
 * Attaches a managed buffer, in stream order.
 *
 * Under the automatic policy there is no need: curail attaches as work and maps require.
 */
curail_status curail_attach(curail_stream *stream, curail_buffer *buffer, curail_attachment to);

/**
 * Starts to move managed memory to a device or `CURAIL_HOST`, after the work that writes it.
 * Launches and maps prefetch by themselves where it pays.
 *
 * Without concurrent managed access it does nothing. `applied`, which may be NULL, tells.
 */
curail_status curail_prefetch(curail_stream *stream,
                              curail_range range,
                              int location,
                              bool *applied);

/**
 * Advises the driver about managed memory, which curail then no longer prefetches by itself.
 * `location` is a device or `CURAIL_HOST`, also for advice that does not use it.
 *
 * Without concurrent managed access it does nothing. `applied`, which may be NULL, tells.
 */
curail_status curail_advise(curail_range range, curail_advice advice, int location, bool *applied);

/**
 * Loads PTX, a cubin or a fatbin from memory. PTX may end with a terminator or not, and may have
 * been saved on Windows. Broken code gives `CURAIL_ERROR_INVALID_CODE`, with the compiler's log.
 *
 * Blocks while the driver compiles, and until running kernels end. Other threads' launches stall
 * meanwhile, so load at start-up.
 */
curail_status curail_module_load(curail_context *context,
                                 const void *image,
                                 size_t size,
                                 curail_module **module);

/** Loads a file as `curail_module_load` does, blocking likewise, and labels it with its path. */
curail_status curail_module_load_file(curail_context *context,
                                      const char *path,
                                      curail_module **module);

/** Wraps someone else's module of `context`, which must stay loaded while its kernels are in use. */
curail_status curail_module_borrow(curail_context *context,
                                   struct CUmod_st *raw,
                                   curail_module **module);

/** Releases the handle. The module's kernels and variables, and their work, keep it loaded. */
curail_status curail_module_destroy(curail_module *module);

/** The driver's `CUmodule`, valid while the handle lives. */
curail_status curail_module_get_raw(curail_module *module, struct CUmod_st **raw);

/**
 * Makes a buffer of the `__device__` or `__constant__` variable called `name`, or gives
 * `CURAIL_ERROR_NOT_FOUND`. It may block until running kernels end, to load the variable.
 *
 * All buffers over one variable are ordered against each other. A kernel that uses it declares it
 * with `curail_indirect`.
 */
curail_status curail_module_get_global(curail_module *module,
                                       const char *name,
                                       curail_buffer **buffer);

/**
 * Finds the kernel called `name`, or gives `CURAIL_ERROR_NOT_FOUND`.
 *
 * It is loaded now, which may block until running kernels end, so that its first launch does not.
 */
curail_status curail_kernel_load(curail_module *module, const char *name, curail_kernel **kernel);

/**
 * Wraps someone else's kernel of `context`, as from `cudaGetFuncBySymbol`, which must stay loaded
 * while it is in use. A `CUkernel`, cast as for `cuLaunchKernel`, will do too.
 *
 * It is loaded now if it has not been, which may block until running kernels end.
 */
curail_status curail_kernel_borrow(curail_context *context,
                                   struct CUfunc_st *raw,
                                   curail_kernel **kernel);

/** Releases the handle. Launches that are queued go on. */
curail_status curail_kernel_destroy(curail_kernel *kernel);

/** The driver's `CUfunction`, valid while the handle lives. */
curail_status curail_kernel_get_raw(curail_kernel *kernel, struct CUfunc_st **raw);

/**
 * Queues `kernel` after all earlier work that conflicts with its arguments. It must touch memory
 * only as they declare.
 *
 * From CUDA 12.4, the number and sizes of the arguments are checked against the kernel's.
 */
curail_status curail_launch(curail_stream *stream,
                            curail_kernel *kernel,
                            const curail_launch_config *config,
                            const curail_arg *args,
                            size_t count);

/**
 * Launches a `CUfunction` of the stream's context, or a `CUkernel` cast to one, without a handle of
 * curail's for it. `curail.cuh` launches `__global__` functions this way.
 *
 * The arguments are not checked against the kernel's, and its first launch may block while the driver
 * loads it. Otherwise as `curail_launch`.
 */
curail_status curail_launch_raw(curail_stream *stream,
                                struct CUfunc_st *raw,
                                const curail_launch_config *config,
                                const curail_arg *args,
                                size_t count);

/** The occupancy for the block, the shared memory and the clusters of `config`, whatever its grid. */
curail_status curail_kernel_get_occupancy(curail_kernel *kernel,
                                          const curail_launch_config *config,
                                          curail_occupancy *occupancy);

/**
 * Orders the work that you queue on the raw stream until `curail_scope_end`, such as TensorRT's,
 * cuBLAS's or a `<<<>>>` launch, by the `uses` that it declares.
 *
 * The stream's context is current meanwhile, and calls that conflict get `CURAIL_ERROR_BUSY`, or
 * wait under `curail_buffer_set_busy_timeout`. The work must be on this stream, or joined back to it
 * before the end. In a capture it is captured.
 */
curail_status curail_scope_begin(curail_stream *stream,
                                 const curail_use *uses,
                                 size_t count,
                                 curail_scope **scope);

/** Makes the context current until `curail_scope_end`, and orders nothing. */
curail_status curail_context_enter(curail_context *context, curail_scope **scope);

/**
 * Ends a scope, and restores the thread's own context. NULL is passed over.
 *
 * The scope stays open if this is the wrong thread, or a later scope is open. After any other
 * failure it has ended.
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

/** Closes the pipeline, cancels the slots that are out, drops its results and releases the handle. */
curail_status curail_pipeline_destroy(curail_pipeline *pipeline);

/**
 * Takes a free slot, and blocks until there is one. Gives `CURAIL_ERROR_CLOSED` after a close.
 *
 * Receiving frees slots, so a thread that does both must only try. Live video tries too, and
 * drops the frame.
 */
curail_status curail_pipeline_acquire(curail_pipeline *pipeline,
                                      uint64_t timeout_ns,
                                      curail_slot *slot);

/** Uploads a frame to the start of the slot's input. Blocks as `curail_upload` does. */
curail_status curail_slot_upload(curail_slot slot, const void *source, size_t size);

/**
 * Uploads a frame whose planes lie apart or have padded rows, as a decoder's NV12 does. Blocks as
 * `curail_upload` does. If any plane does not fit, none is uploaded.
 */
curail_status curail_slot_upload_planes(curail_slot slot, const curail_plane *planes, size_t count);

/**
 * Maps the slot's own host memory, as large as its input, for a decoder or a `read` to write the frame
 * into. That saves the copy which `curail_slot_upload` makes. Unmap it, and then call
 * `curail_slot_upload_mapped`.
 *
 * A slot's first map allocates the memory. Later ones block until its last frame has been uploaded.
 */
curail_status curail_slot_map(curail_slot slot,
                              uint64_t timeout_ns,
                              curail_view *view);

/**
 * Uploads the first `size` bytes that were written through `curail_slot_map` to the start of the
 * slot's input.
 */
curail_status curail_slot_upload_mapped(curail_slot slot, size_t size);

/**
 * Says that the frame's work is queued, and that its result is the first `size` bytes of the
 * output. After a failure the slot is still yours.
 */
curail_status curail_slot_submit(curail_slot slot, size_t size);

/** Drops the frame, and frees its slot. A slot that is all zero is passed over. */
curail_status curail_slot_cancel(curail_slot slot);

/**
 * Copies the oldest result into the `size` bytes at `target`, and frees its slot. Blocks until
 * there is one. `received`, which may be NULL, becomes its size.
 *
 * Gives `CURAIL_ERROR_CLOSED` once the pipeline is closed and empty. After any other failure the
 * result is still there.
 */
curail_status curail_pipeline_receive(curail_pipeline *pipeline,
                                      void *target,
                                      size_t size,
                                      uint64_t timeout_ns,
                                      size_t *received);

/**
 * Gives the oldest result where it lies, to be read, without the copy that `curail_pipeline_receive`
 * makes. Blocks and fails as that does. `curail_unmap` frees its slot, and later results can be
 * received meanwhile.
 *
 * A pipeline with very large results has no host memory for them until this allocates it.
 */
curail_status curail_pipeline_receive_mapped(curail_pipeline *pipeline,
                                             uint64_t timeout_ns,
                                             curail_view *view);

/** Says that no more frames will come. Slots that are out can still be submitted and received. */
curail_status curail_pipeline_close(curail_pipeline *pipeline);

/**
 * Runs `work` over `input` a chunk at a time, into `output`, with the uploads, the work and the
 * downloads overlapped. Blocks until all of `output` has landed.
 *
 * Both arrays are pageable memory, do not overlap, and hold `items` items, such as elements, rows
 * or frames. A chunk is whole items. `work` is called in order, on this thread, and should only
 * queue work. Its first failure is this call's, with `output` partly written.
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
 * Ends a capture, on any thread, and makes a graph of it. Blocks while the driver instantiates
 * the graph, but not for GPU work.
 *
 * Unless a handle or a pointer is refused, the capture's handle is released even on failure.
 */
curail_status curail_capture_end(curail_capture *capture, curail_graph **graph);

/**
 * Ends a capture, and makes later replays of `graph` do its work instead. Replays that are queued
 * already keep the old work. The capture's handle is released as by `curail_capture_end`.
 *
 * If the same kinds of call were made in the same order and wait for the same ones, the graph is
 * updated in place, at a fraction of the cost of making one. Values, buffers, sizes and launch shapes
 * may all differ. Otherwise the graph is rebuilt. It may also be rebuilt if a copy or a fill of an array
 * changes, if a buffer is of another kind of memory, if a copy changes between one row and several, or if
 * a scope makes a raw 2D or 3D copy.
 *
 * `in_place`, which may be NULL, is set to whether the update was in place. The graph must be of the same
 * context, and not borrowed. After a failure the graph is unchanged.
 */
curail_status curail_capture_update(curail_capture *capture,
                                    curail_graph *graph,
                                    bool *in_place);

/** Ends a capture, and discards what it has recorded. NULL is passed over. */
curail_status curail_capture_cancel(curail_capture *capture);

/**
 * Wraps someone else's executable graph of `context`, which must live until the handle is destroyed.
 * Each replay is ordered by `uses`, and the graph keeps those buffers alive.
 */
curail_status curail_graph_borrow(curail_context *context,
                                  struct CUgraphExec_st *raw,
                                  const curail_use *uses,
                                  size_t count,
                                  curail_graph **graph);

/**
 * Queues all of a graph's work, ordered against other work by the bytes that it touches. Replays
 * of one graph run one after another.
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
 * Makes a file descriptor, which is yours to close, from which another process can import a buffer that
 * was made shareable. The memory lasts while any process has a buffer or a descriptor of it. Blocks
 * only until a new buffer has been zeroed.
 *
 * The work of two processes is not ordered. A `curail_publisher` does that. The functions that share
 * between processes exist only on Linux.
 */
curail_status curail_buffer_export(curail_buffer *buffer,
                                   int *descriptor);

/**
 * Makes a buffer over the memory that another process has exported from the same GPU. `size` must be
 * what it was made with. The descriptor stays yours, and may be closed afterwards.
 */
curail_status curail_buffer_import(curail_context *context,
                                   int descriptor,
                                   size_t size,
                                   curail_buffer **buffer);

/**
 * Gives the legacy IPC handle of a range of device memory that is not shareable, for PyTorch, CuPy or
 * Triton. Blocks only until a new buffer has been zeroed.
 *
 * Keep the buffer until every other process has closed the handle. You must order their work yourself, and
 * they can reach other buffers that lie beside this one. curail never reuses the memory for another buffer.
 */
curail_status curail_buffer_export_ipc(curail_range range,
                                       curail_ipc_handle *handle);

/**
 * Makes a buffer over the device memory that another process has given a legacy IPC handle for. The
 * handle is closed after the last use, when the device is quiet or the context is trimmed.
 *
 * The other process must live and keep the memory until then, and its work is yours to order.
 */
curail_status curail_buffer_import_ipc(curail_context *context,
                                       const curail_ipc_handle *handle,
                                       curail_buffer **buffer);

/**
 * Makes a ring of slots of `slot_size` bytes, and listens at the socket `path`. It takes the path over
 * from a publisher that has died. Blocks as `curail_buffer_create` does.
 *
 * Gives `CURAIL_ERROR_BUSY` if a live process has the path, and `CURAIL_ERROR_UNSUPPORTED` if the
 * device cannot export its memory.
 */
curail_status curail_publisher_create(curail_context *context,
                                      const char *path,
                                      size_t slot_size,
                                      const curail_publisher_options *options,
                                      curail_publisher **publisher);

/**
 * Takes no more frames, and blocks until the work on those that were published is over. It does not
 * wait for the subscribers, who can drain the channel even after this process has ended. You must still
 * destroy the handle.
 */
curail_status curail_publisher_close(curail_publisher *publisher,
                                     uint64_t timeout_ns);

/**
 * Releases the handle, cancels the slots that are acquired, frees the path and closes the channel, without
 * blocking. The frames that have been published are still delivered: if the process exits, the exit waits
 * up to five seconds for their work.
 *
 * A process that exits without closing or destroying its publisher looks to the subscribers as if it had
 * crashed.
 */
curail_status curail_publisher_destroy(curail_publisher *publisher);

/** How many subscribers there are now. */
curail_status curail_publisher_count_subscribers(curail_publisher *publisher, size_t *count);

/**
 * Blocks until there are at least `count` subscribers. Each gets the frames that are published after it
 * has come.
 */
curail_status curail_publisher_wait_for_subscribers(curail_publisher *publisher,
                                                    size_t count,
                                                    uint64_t timeout_ns);

/**
 * A file descriptor that is readable while `curail_publisher_acquire` would not have to wait. Only poll
 * it: it stays the publisher's.
 */
curail_status curail_publisher_get_descriptor(curail_publisher *publisher,
                                              int *descriptor);

/**
 * Blocks until there is a slot that no subscriber has, and lends its buffer, with an earlier frame
 * still in it. The handle lasts until the slot is published or cancelled, and is not yours to destroy.
 */
curail_status curail_publisher_acquire(curail_publisher *publisher,
                                       uint64_t timeout_ns,
                                       curail_buffer **slot);

/**
 * Publishes the first `size` bytes of a slot, with a timestamp of any meaning and up to
 * `CURAIL_MOST_METADATA` bytes of `metadata`. After a failure the slot is still yours.
 *
 * Does not block: subscribers get the frame when the work that has been queued on the buffer is over,
 * and after the frames that were published before it.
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
 * Joins the channel at `path`, and gets the frames that are published from then on. Blocks until a
 * publisher is there and has answered. `CURAIL_TRY` still gives one that is there a tenth of a second.
 *
 * The publisher must run as this process's user or as root. Otherwise, anyone who could create the path
 * could feed this process frames.
 *
 * Gives `CURAIL_ERROR_IO` if the publisher is another user's or does not admit this one,
 * `CURAIL_ERROR_UNSUPPORTED` if it has another version of the protocol, and `CURAIL_ERROR_WRONG_CONTEXT`
 * if it is on another GPU.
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
 * A file descriptor that is readable while there is a frame or the channel has ended, and now and then
 * without cause. Only poll it, and then receive with `CURAIL_TRY`: it stays the subscriber's.
 */
curail_status curail_subscriber_get_descriptor(curail_subscriber *subscriber,
                                               int *descriptor);

/**
 * Blocks until there is a frame.
 *
 * Once the frames that were published have been drained, it gives `CURAIL_ERROR_CLOSED` if the publisher
 * has closed the channel, and `CURAIL_ERROR_IO` if it has died or its GPU work failed.
 */
curail_status curail_subscriber_receive(curail_subscriber *subscriber,
                                        uint64_t timeout_ns,
                                        curail_frame *frame);

/**
 * Says who owns a live raw stream. A default stream belongs to the current context.
 *
 * The inspections need no other part of curail, and create no context.
 */
curail_status curail_inspect_stream(struct CUstream_st *raw, curail_stream_info *info);

/** Says what kind of memory any address is in, and whose. */
curail_status curail_inspect_pointer(const void *pointer, curail_pointer_info *info);

/**
 * Checks that kernels on a live raw stream can reach each of `pointers` that is not NULL.
 *
 * `CURAIL_ERROR_WRONG_CONTEXT` names the first that another context or device owns, and both
 * contexts. `CURAIL_ERROR_INVALID_ARGUMENT` names one that is not CUDA memory.
 */
curail_status curail_inspect_together(struct CUstream_st *raw,
                                      const void *const *pointers,
                                      size_t count);

/**
 * Sets the name by which errors, race reports and traces call a context, stream, event, buffer,
 * texture, surface, module, kernel, pipeline, graph, publisher or subscriber. `label` is copied.
 */
curail_status curail_set_label(const void *object, const char *label);

/** Copies an object's label into the `size` bytes at `label`, cut short if need be, and terminated. */
curail_status curail_get_label(const void *object, char *label, size_t size);

/** Opens the context of a stream or a buffer. The new handle is yours to destroy. */
curail_status curail_context_of(const void *object, curail_context **context);

/**
 * Turns the race check on, for work queued from now on. `CURAIL_CHECK=1` does so too, and prints
 * each new race to standard error.
 *
 * It reports conflicting accesses to buffers under the manual policy that nothing orders, whether
 * or not this run's timing exposed them. It sees only calls made through curail, so no report
 * does not mean no race.
 */
curail_status curail_check_start(void);

/** Turns the race check off. Races found so far can still be taken. */
curail_status curail_check_stop(void);

/** Takes the oldest race that has not been taken. If there is none, its `count` is zero. */
curail_status curail_check_take_race(curail_race *race);

/**
 * Gives the source position of this thread's next call, for race reports and traces.
 *
 * The macros at the end of this header call it; bindings to other languages may. It does nothing
 * unless the race check or a trace is on. `file` is copied.
 */
void curail_note_site(const char *file, uint32_t line);

/**
 * Begins a timeline for Perfetto and `curail explain`, as `CURAIL_TRACE=file.json` does for a
 * whole run. A trace that is under way is stopped first. Blocks on the file system.
 *
 * The file is written by a flush, by a stop and at exit. It keeps the first 500,000 records, or
 * as many as `CURAIL_TRACE_RECORDS` says, and counts the rest.
 */
curail_status curail_trace_start(const char *path);

/**
 * Writes the file afresh with all that has finished so far, if there is a trace, and goes on.
 * Blocks on the file system, but never for the GPU.
 */
curail_status curail_trace_flush(void);

/** The same, blocking likewise, and ends the trace, even if the file cannot be written. */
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

/* No parameter, but memory that the kernel reaches through pointers or as a variable. */
static inline curail_arg curail_indirect(curail_use use) {
    curail_arg arg = {CURAIL_ARG_INDIRECT, 0, use, NULL, 0};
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

/* An argument: the `size` bytes at `value`, as they are at the launch. */
static inline curail_arg curail_value(const void *value, size_t size) {
    curail_arg arg = {CURAIL_ARG_VALUE, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, value, size};
    return arg;
}

/* An argument: a variable of the parameter's type, as it is at the launch. */
#define CURAIL_VALUE(variable) curail_value(&(variable), sizeof(variable))

/* An argument: a value that is not searched for addresses, so the launch orders nothing by it. */
static inline curail_arg curail_unordered(const void *value, size_t size) {
    curail_arg arg = {CURAIL_ARG_UNORDERED, 0, {{NULL, 0, 0, 0}, CURAIL_READ, 0}, value, size};
    return arg;
}

/* A row of blocks of 256, with a thread for each of `threads` items as far as a grid goes. */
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
