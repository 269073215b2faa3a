// curail for C++17: move-only owners, typed buffers and exceptions over curail.h.
//
// Each function makes the C call of the same name, and curail.h says what that does, whether it
// blocks and which threads may make it. Here, lengths count elements, and a failure throws Error.
// For the rest of the C interface, write check(curail_trace_flush()), and pass objects by get().
// A Buffer's get() is a curail_range, and get().buffer its curail_buffer.

#ifndef CURAIL_HPP
#define CURAIL_HPP

#include <array>
#include <chrono>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "curail.h"

namespace curail {

/// A failed call. what() names the operation, the object, the cause and a remedy.
class Error : public std::runtime_error {
public:
    Error(curail_status status, const char *message, uint32_t driver_code = 0)
        : std::runtime_error(message), status_(status), driver_code_(driver_code) {}

    curail_status status() const noexcept { return status_; }
    /// The driver's CUresult, or 0 if the driver had no part in it.
    uint32_t driver_code() const noexcept { return driver_code_; }

private:
    curail_status status_;
    uint32_t driver_code_;
};

/// Throws unless a C call has succeeded.
inline void check(curail_status status) {
    if (status != CURAIL_OK)
        throw Error(status, curail_error_message(), curail_error_driver_code());
}

/// How long to wait. Zero only tries.
using Timeout = std::chrono::nanoseconds;
inline constexpr Timeout forever = Timeout::max();

/// The caller's position, for race reports and traces. Leave it to the default argument.
struct Site {
    const char *file;
    uint32_t line;

#ifdef CURAIL_NO_CALL_SITES
    static constexpr Site here() noexcept { return {nullptr, 0}; }
#else
    static constexpr Site here(const char *file = __builtin_FILE(),
                               uint32_t line = __builtin_LINE()) noexcept {
        return {file, line};
    }
#endif
};

namespace detail {

template <class Function, class... Args>
curail_status attempt(Site site, Function function, const Args &...args) {
    if (site.file) curail_note_site(site.file, site.line);
    return function(args...);
}

template <class Function, class... Args>
void call(Site site, Function function, const Args &...args) {
    check(attempt(site, function, args...));
}

/// Makes a call whose last parameter is its output.
template <class Output, class Function, class... Args>
Output make(Site site, Function function, const Args &...args) {
    Output output{};
    call(site, function, args..., &output);
    return output;
}

inline uint64_t ns(Timeout timeout) noexcept {
    if (timeout == forever) return CURAIL_FOREVER;
    return timeout.count() > 0 ? static_cast<uint64_t>(timeout.count()) : CURAIL_TRY;
}

/// Saturates, so that the library refuses a length that overflows.
template <class T>
constexpr size_t bytes(size_t length) noexcept {
    static_assert(std::is_trivially_copyable_v<T>, "elements are copied as bytes");
    return length > SIZE_MAX / sizeof(T) ? SIZE_MAX : length * sizeof(T);
}

/// Keeps a parameter from deciding T.
template <class T>
using Same = std::enable_if_t<true, T>;

/// A C handle, or a struct that serves as one. It owns nothing.
template <class Handle>
class Ref {
public:
    Ref() = default;
    explicit Ref(Handle handle) noexcept : handle_(handle) {}

    /// For calls to the C interface.
    Handle get() const noexcept { return handle_; }

protected:
    Handle handle_{};
};

template <class Object>
struct Labelled : Ref<Object *> {
    using Ref<Object *>::Ref;
    void set_label(const char *label) const { check(curail_set_label(this->get(), label)); }
};

/// Adds sole ownership to a reference. An owner that is new or moved from is empty.
template <class Base, auto destroy>
class Owner : public Base {
public:
    Owner() = default;
    /// Takes over a handle from the C interface.
    explicit Owner(decltype(Base().get()) handle) : Base(handle) {}
    Owner(Owner &&other) noexcept : Base(other.release()) {}
    Owner &operator=(Owner &&other) noexcept {
        destroy(std::exchange(this->handle_, other.release()));
        return *this;
    }
    ~Owner() { destroy(this->handle_); }

    /// Hands the handle over to the C interface.
    auto release() noexcept { return std::exchange(this->handle_, {}); }
};

inline curail_buffer_info info_of(curail_buffer *buffer) {
    curail_buffer_info info{};
    info.struct_size = sizeof info;
    check(curail_buffer_get_info(buffer, &info));
    return info;
}

inline curail_status destroy_buffer(curail_range all) { return curail_buffer_destroy(all.buffer); }

}  // namespace detail

class Context : public detail::Owner<detail::Labelled<curail_context>, curail_context_destroy> {
public:
    using Owner::Owner;

    static Context primary(int device = 0, const curail_context_options *options = nullptr) {
        return Context(detail::make<curail_context *>({}, curail_context_primary, device, options));
    }
    static Context borrow(CUctx_st *raw) {
        return Context(detail::make<curail_context *>({}, curail_context_borrow, raw));
    }
    CUctx_st *raw() const { return detail::make<CUctx_st *>({}, curail_context_get_raw, get()); }
};

/// Elements that are the host's until this is destroyed. T is const if they may only be read.
template <class T>
class View : public detail::Owner<detail::Ref<curail_view>, curail_unmap> {
public:
    using Owner::Owner;

    T *data() const noexcept { return static_cast<T *>(handle_.data); }
    size_t size() const noexcept { return handle_.size / sizeof(T); }
    T *begin() const noexcept { return data(); }
    T *end() const noexcept { return data() + size(); }
    T &operator[](size_t index) const noexcept { return data()[index]; }
};

/// Some elements of a buffer, which it does not keep alive.
template <class T>
class Range : public detail::Ref<curail_range> {
public:
    Range() = default;
    /// A range from the C interface.
    explicit Range(curail_range range) : Ref(range) {
        if (range.flags == CURAIL_RANGE_WHOLE) {
            handle_ = curail_part(range.buffer, 0, detail::info_of(range.buffer).size);
        }
    }

    size_t size() const noexcept { return handle_.size / sizeof(T); }

    Range slice(size_t first, size_t length) const {
        if (first > size() || length > size() - first) {
            throw Error(CURAIL_ERROR_INVALID_ARGUMENT, "cannot slice: that is outside the range");
        }
        size_t offset = handle_.offset + first * sizeof(T);
        return Range(curail_part(handle_.buffer, offset, length * sizeof(T)));
    }

    /// The GPU's address of the first element, for work inside a scope.
    T *raw() const {
        char *start = static_cast<char *>(detail::info_of(handle_.buffer).device_pointer);
        return reinterpret_cast<T *>(start + handle_.offset);
    }

    View<const T> map(Timeout timeout = forever, Site site = Site::here()) const {
        return View<const T>(map_for(CURAIL_READ, timeout, site));
    }
    View<T> map_mut(Timeout timeout = forever, Site site = Site::here()) const {
        return View<T>(map_for(CURAIL_WRITE, timeout, site));
    }

private:
    curail_view map_for(curail_access access, Timeout timeout, Site site) const {
        return detail::make<curail_view>(site, curail_map, get(), access, detail::ns(timeout));
    }
};

/// Owns a buffer, and is the Range of all of it.
template <class T>
class Buffer : public detail::Owner<Range<T>, detail::destroy_buffer> {
public:
    Buffer() = default;
    /// Takes over a buffer from the C interface.
    explicit Buffer(curail_buffer *buffer) : Buffer::Owner(curail_whole(buffer)) {}

    Buffer(const Context &context, size_t length, const curail_buffer_options &options,
           Site site = Site::here())
        : Buffer(detail::make<curail_buffer *>(site, curail_buffer_create, context.get(),
                                               detail::bytes<T>(length), &options)) {}

    Buffer(const Context &context, size_t length, curail_memory_kind kind = CURAIL_MEMORY_DEVICE,
           Site site = Site::here())
        : Buffer(context, length, options_for(kind, CURAIL_PURPOSE_NONE), site) {}

    Buffer(const Context &context, size_t length, curail_purpose purpose, Site site = Site::here())
        : Buffer(context, length, options_for(CURAIL_MEMORY_DEVICE, purpose), site) {}

    void set_label(const char *label) const { check(curail_set_label(this->get().buffer, label)); }

private:
    static curail_buffer_options options_for(curail_memory_kind kind, curail_purpose purpose) {
        curail_buffer_options options{};
        options.struct_size = sizeof options;
        options.kind = kind;
        options.purpose = purpose;
        return options;
    }
};

/// What a scope declares.
template <class T>
curail_use reads(const Range<T> &range) noexcept {
    return curail_reads(range.get());
}
template <class T>
curail_use writes(const Range<T> &range) noexcept {
    return curail_writes(range.get());
}

/// The pointer arguments of a launch.
template <class T>
curail_arg in(const Range<T> &range) noexcept {
    return curail_in(range.get());
}
template <class T>
curail_arg out(const Range<T> &range) noexcept {
    return curail_out(range.get());
}

class Kernel : public detail::Owner<detail::Labelled<curail_kernel>, curail_kernel_destroy> {
public:
    using Owner::Owner;
};

class Module : public detail::Owner<detail::Labelled<curail_module>, curail_module_destroy> {
public:
    using Owner::Owner;

    static Module load(const Context &context, std::string_view image) {
        return Module(detail::make<curail_module *>({}, curail_module_load, context.get(),
                                                    image.data(), image.size()));
    }
    static Module load_file(const Context &context, const char *path) {
        return Module(
            detail::make<curail_module *>({}, curail_module_load_file, context.get(), path));
    }
    Kernel kernel(const char *name) const {
        return Kernel(detail::make<curail_kernel *>({}, curail_kernel_load, get(), name));
    }
};

class Event : public detail::Owner<detail::Labelled<curail_event>, curail_event_destroy> {
public:
    using Owner::Owner;

    CUevent_st *raw() const { return detail::make<CUevent_st *>({}, curail_event_get_raw, get()); }
    bool query() const { return detail::make<bool>({}, curail_event_query, get()); }
    void synchronize(Timeout timeout = forever, Site site = Site::here()) const {
        detail::call(site, curail_event_synchronize, get(), detail::ns(timeout),
                     CURAIL_WAIT_DEFAULT);
    }
};

class Graph : public detail::Owner<detail::Labelled<curail_graph>, curail_graph_destroy> {
public:
    using Owner::Owner;

    /// Captures what record() queues on `streams`. If it throws, the capture is cancelled.
    template <class Record>
    static Graph capture(std::initializer_list<detail::Labelled<curail_stream>> streams,
                         Record &&record) {
        std::vector<curail_stream *> handles;
        for (const auto &stream : streams) handles.push_back(stream.get());
        detail::Owner<detail::Ref<curail_capture *>, curail_capture_cancel> open(
            detail::make<curail_capture *>({}, curail_capture_begin, handles.data(),
                                           handles.size()));
        record();
        return Graph(detail::make<curail_graph *>({}, curail_capture_end, open.release()));
    }
};

/// The shape of a launch, such as curail_linear(n). It carries the call site, which cannot follow
/// a variadic list.
struct LaunchConfig {
    LaunchConfig(const curail_launch_config &from, Site at = Site::here()) noexcept
        : config(from), site(at) {}

    curail_launch_config config;
    Site site;
};

/// A stream that something else owns, as a pipeline does.
class StreamRef : public detail::Labelled<curail_stream> {
public:
    using Labelled::Labelled;

    CUstream_st *raw() const {
        return detail::make<CUstream_st *>({}, curail_stream_get_raw, get());
    }

    /// `source` is a vector, an array, a span or the like.
    template <class T, class Elements>
    void upload(const Range<T> &target, const Elements &source, Site site = Site::here()) const {
        upload(target, std::data(source), std::size(source), site);
    }
    template <class T>
    void upload(const Range<T> &target, const T *source, size_t length,
                Site site = Site::here()) const {
        detail::call(site, curail_upload, get(), target.get(), source, detail::bytes<T>(length));
    }

    /// `target` is a vector, an array, a span or the like, and is not resized.
    template <class Elements, class T>
    void download(Elements &&target, const Range<T> &source, Site site = Site::here()) const {
        download(std::data(target), std::size(target), source, site);
    }
    template <class T>
    void download(T *target, size_t length, const Range<T> &source,
                  Site site = Site::here()) const {
        detail::call(site, curail_download, get(), target, detail::bytes<T>(length), source.get());
    }

    template <class T>
    void copy(const Range<T> &target, const Range<T> &source, Site site = Site::here()) const {
        detail::call(site, curail_copy, get(), target.get(), source.get());
    }
    template <class T>
    void fill(const Range<T> &target, const detail::Same<T> &value,
              Site site = Site::here()) const {
        detail::call(site, curail_fill, get(), target.get(), &value, sizeof value);
    }

    /// Each argument is an in(), an out(), a curail_indirect(), or a value of the parameter's type.
    template <class... Args>
    void launch(const Kernel &kernel, const LaunchConfig &shape, const Args &...args) const {
        const std::array<curail_arg, sizeof...(args)> list{{argument(args)...}};
        detail::call(shape.site, curail_launch, get(), kernel.get(), &shape.config, list.data(),
                     list.size());
    }

    /// Orders the foreign work that enqueue(raw()) queues by its `uses`, and returns what that
    /// returns. The scope also ends if it throws.
    template <class Enqueue>
    auto scope(std::initializer_list<curail_use> uses, Enqueue &&enqueue,
               Site site = Site::here()) const {
        detail::Owner<detail::Ref<curail_scope *>, curail_scope_end> open(
            detail::make<curail_scope *>(site, curail_scope_begin, get(), uses.begin(),
                                         uses.size()));
        if constexpr (std::is_void_v<decltype(enqueue(raw()))>) {
            enqueue(raw());
            detail::call(site, curail_scope_end, open.release());
        } else {
            auto result = enqueue(raw());
            detail::call(site, curail_scope_end, open.release());
            return result;
        }
    }

    void replay(const Graph &graph, Site site = Site::here()) const {
        detail::call(site, curail_replay, get(), graph.get());
    }

    Event record() const {
        return Event(detail::make<curail_event *>({}, curail_event_record, get()));
    }
    void wait(const Event &event) const { check(curail_stream_wait_event(get(), event.get())); }
    void wait(const StreamRef &other) const {
        check(curail_stream_wait_stream(get(), other.get()));
    }
    bool query() const { return detail::make<bool>({}, curail_stream_query, get()); }
    void synchronize(Timeout timeout = forever, Site site = Site::here()) const {
        detail::call(site, curail_stream_synchronize, get(), detail::ns(timeout),
                     CURAIL_WAIT_DEFAULT);
    }

private:
    static curail_arg argument(const curail_arg &arg) noexcept { return arg; }

    template <class T>
    static curail_arg argument(const T &value) noexcept {
        static_assert(!std::is_base_of_v<detail::Ref<curail_range>, T> &&
                          !std::is_same_v<T, curail_range> && !std::is_same_v<T, curail_use>,
                      "pass a buffer as curail::in(buffer) or curail::out(buffer)");
        return curail_value(&value, detail::bytes<T>(1));
    }
};

class Stream : public detail::Owner<StreamRef, curail_stream_destroy> {
public:
    using Owner::Owner;

    explicit Stream(const Context &context, const curail_stream_options *options = nullptr,
                    Site site = Site::here())
        : Owner(detail::make<curail_stream *>(site, curail_stream_create, context.get(), options)) {
    }

    static Stream borrow(const Context &context, CUstream_st *raw) {
        return Stream(detail::make<curail_stream *>({}, curail_stream_borrow, context.get(), raw));
    }
};

/// One frame's place in a pipeline. Destroying it unsubmitted drops the frame.
template <class In, class Out>
class Slot : public detail::Owner<detail::Ref<curail_slot>, curail_slot_cancel> {
public:
    using Owner::Owner;

    StreamRef stream() const noexcept { return StreamRef(handle_.stream); }
    Range<In> input() const { return Range<In>(curail_whole(handle_.input)); }
    Range<Out> output() const { return Range<Out>(curail_whole(handle_.output)); }

    void upload(const In *frame, size_t length, Site site = Site::here()) const {
        detail::call(site, curail_slot_upload, get(), frame, detail::bytes<In>(length));
    }
    void submit(size_t length, Site site = Site::here()) {
        detail::call(site, curail_slot_submit, get(), detail::bytes<Out>(length));
        release();
    }
};

/// What a wait on a pipeline gives: a value; std::nullopt if none came in time; or closed(), if
/// none ever will. It is true only with a value, so a loop that waits for ever ends at the close.
template <class T>
class [[nodiscard]] Outcome {
public:
    explicit operator bool() const noexcept { return value_.has_value(); }
    bool closed() const noexcept { return closed_; }

    /// These throw std::bad_optional_access if there is no value.
    T &operator*() & { return value_.value(); }
    const T &operator*() const & { return value_.value(); }
    T operator*() && { return std::move(value_).value(); }
    T *operator->() { return &value_.value(); }
    const T *operator->() const { return &value_.value(); }

    friend bool operator==(const Outcome &it, std::nullopt_t) noexcept { return it.late(); }
    friend bool operator==(std::nullopt_t, const Outcome &it) noexcept { return it.late(); }
    friend bool operator!=(const Outcome &it, std::nullopt_t) noexcept { return !it.late(); }
    friend bool operator!=(std::nullopt_t, const Outcome &it) noexcept { return !it.late(); }

private:
    template <class, class>
    friend class Pipeline;

    Outcome(curail_status status, Timeout timeout, T value)
        : closed_(status == CURAIL_ERROR_CLOSED) {
        // To a call that may wait, busy means an open scope, which must not pass for the end.
        bool tried = detail::ns(timeout) == CURAIL_TRY;
        if (closed_ || status == (tried ? CURAIL_ERROR_BUSY : CURAIL_ERROR_TIMEOUT)) return;
        check(status);
        value_ = std::move(value);
    }

    bool late() const noexcept { return !value_ && !closed_; }

    std::optional<T> value_;
    bool closed_;
};

template <class In, class Out = In>
class Pipeline : public detail::Owner<detail::Labelled<curail_pipeline>, curail_pipeline_destroy> {
public:
    using Owner::Owner;

    Pipeline(const Context &context, size_t input_length, size_t output_length,
             const curail_pipeline_options *options = nullptr, Site site = Site::here())
        : Owner(detail::make<curail_pipeline *>(site, curail_pipeline_create, context.get(),
                                                detail::bytes<In>(input_length),
                                                detail::bytes<Out>(output_length), options)) {}

    /// Gives a free slot, or closed() after a close.
    Outcome<Slot<In, Out>> acquire(Timeout timeout = forever, Site site = Site::here()) const {
        curail_slot slot{};
        curail_status status =
            detail::attempt(site, curail_pipeline_acquire, get(), detail::ns(timeout), &slot);
        return {status, timeout, Slot<In, Out>(slot)};
    }

    /// Gives the oldest result's length, or closed() once the pipeline is closed and empty.
    Outcome<size_t> receive(Out *target, size_t length, Timeout timeout = forever,
                            Site site = Site::here()) const {
        size_t size = 0;
        curail_status status =
            detail::attempt(site, curail_pipeline_receive, get(), target,
                            detail::bytes<Out>(length), detail::ns(timeout), &size);
        return {status, timeout, size / sizeof(Out)};
    }

    void close() const { check(curail_pipeline_close(get())); }
};

}  // namespace curail

#endif  // CURAIL_HPP
