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
#define CURAIL_VERSION_MAJOR @MAJOR@
#define CURAIL_VERSION_MINOR @MINOR@
#define CURAIL_VERSION_PATCH @PATCH@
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
