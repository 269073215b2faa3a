// Tests curail.hpp, on either driver: wrapper kernels/testing.ptx
#include <curail.hpp>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

using namespace curail;
using namespace std::chrono_literals;
using Numbers = std::vector<uint32_t>;

#define EXPECT(condition) expect(condition, #condition, __LINE__)

namespace {

void expect(bool holds, const char *condition, int line) {
    if (holds) return;
    std::fprintf(stderr, "line %d: expected %s\n", line, condition);
    std::exit(1);
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

template <class Body>
bool throws(curail_status status, std::string_view words, Body body) {
    try {
        body();
    } catch (const Error &error) {
        if (error.status() == status && contains(error.what(), words)) return true;
        std::fprintf(stderr, "%s: %s\n", curail_status_name(error.status()), error.what());
    }
    return false;
}

template <class... Owners>
constexpr bool move_only =
    ((std::is_nothrow_move_constructible_v<Owners> && std::is_nothrow_move_assignable_v<Owners> &&
      !std::is_copy_constructible_v<Owners> && !std::is_copy_assignable_v<Owners>) &&
     ...);
static_assert(move_only<Context, Stream, Event, Module, Kernel, Graph, Buffer<int>, View<int>,
                        Pipeline<int>, Slot<int, int>>);

struct Tests {
    const char *ptx;
    Context context = Context::primary();
    Kernel add = Module::load_file(context, ptx).kernel("add_scalar");
    Stream one{context}, other{context};

    Numbers read(const Range<uint32_t> &range) const {
        Numbers numbers(range.size());
        one.download(numbers, range);
        return numbers;
    }

    void work_orders_itself() const {
        Buffer<uint32_t> x(context, 4), y(context, 4);
        one.upload(x, Numbers{1, 2, 3, 4});
        other.launch(add, curail_linear(4), in(x), out(y), uint32_t{10}, uint64_t{4});
        one.fill(y.slice(1, 3).slice(1, 1), 7);
        other.copy(y.slice(0, 1), x.slice(3, 1));
        EXPECT(read(y) == Numbers({4, 12, 7, 14}));
        EXPECT(y.slice(3, 1).raw() == y.raw() + 3);

        Event done = other.record();
        one.wait(done);
        one.wait(other);
        done.synchronize(30s);
        one.synchronize();
        EXPECT(done.query() && done.raw() && one.query());
    }

    void failures_throw() const {
        Buffer<uint32_t> x(context, 4);
        one.set_label("camera");
        EXPECT(throws(CURAIL_ERROR_INVALID_ARGUMENT, "camera", [&] { one.upload(x, Numbers(5)); }));
        EXPECT(throws(CURAIL_ERROR_INVALID_ARGUMENT, "slice", [&] { x.slice(0, 2).slice(1, 2); }));
        EXPECT(throws(CURAIL_ERROR_INVALID_CODE, "", [&] { Module::load(context, "not PTX"); }));
        // In bytes, this length would wrap around to the buffer's.
        uint32_t four[4] = {};
        EXPECT(throws(CURAIL_ERROR_INVALID_ARGUMENT, "",
                      [&] { one.upload(x, four, SIZE_MAX / 4 + 5); }));
    }

    void each_handle_has_one_owner() const {
        Buffer<uint32_t> first(context, 4), second(context, 8);
        Range<uint32_t> replaced = first, moved = second;
        first = std::move(second);
        EXPECT(first.size() == 8 && second.size() == 0);
        EXPECT(throws(CURAIL_ERROR_INVALID_HANDLE, "", [&] { one.fill(replaced, 0); }));
        std::swap(first, first);
        {
            Buffer<uint32_t> last(first.release().buffer);
            one.fill(moved, 0);
        }
        EXPECT(throws(CURAIL_ERROR_INVALID_HANDLE, "", [&] { one.fill(moved, 0); }));

        Context borrowed = Context::borrow(context.raw());
        EXPECT(Stream::borrow(borrowed, one.raw()).raw() == one.raw());
    }

    void a_view_holds_its_range() const {
        Buffer<uint32_t> x(context, 3, CURAIL_PURPOSE_SHARED), y(context, 3, CURAIL_MEMORY_PINNED);
        {
            View<uint32_t> view = x.map_mut();
            std::iota(view.begin(), view.end(), 5u);
            EXPECT(throws(CURAIL_ERROR_BUSY, "", [&] { one.copy(y, x); }));
        }
        one.copy(y, x);
        View<const uint32_t> view = y.map();
        EXPECT(view.size() == 3 && view[0] == 5 && view[2] == 7);
    }

    void a_scope_orders_foreign_work_and_always_ends() const {
        using Memset = int (*)(uint32_t *, uint32_t, size_t, CUstream_st *);
        void *address = nullptr;
        check(curail_driver_get_symbol("cuMemsetD32Async", &address));

        Buffer<uint32_t> x(context, 2);
        one.fill(x, 1);
        int result = other.scope({writes(x)}, [&](CUstream_st *raw) {
            return reinterpret_cast<Memset>(address)(x.raw(), 9, 1, raw);
        });
        EXPECT(result == 0 && read(x) == Numbers({9, 1}));

        EXPECT(throws(CURAIL_ERROR_BUSY, "",
                      [&] { other.scope({reads(x)}, [&](CUstream_st *) { one.fill(x, 2); }); }));
        one.fill(x, 3);
        EXPECT(read(x) == Numbers({3, 3}));
    }

    void a_capture_replays_or_is_cancelled() const {
        Buffer<uint32_t> x(context, 1), y(context, 1);
        EXPECT(throws(CURAIL_ERROR_CAPTURE, "", [&] { Graph::capture({one}, [&] { read(x); }); }));
        Graph graph = Graph::capture({one, other}, [&] {
            one.launch(add, curail_linear(1), in(x), out(y), uint32_t{5}, uint64_t{1});
            other.copy(x, y);
        });
        one.fill(x, 0);
        one.replay(graph);
        other.replay(graph);
        EXPECT(read(x) == Numbers({10}));
    }

    void a_pipeline_gives_results_in_order() const {
        Pipeline<uint32_t> pipeline(context, 1, 1);
        EXPECT(bool(pipeline.acquire()));
        uint32_t sent = 0, received = 0, result = 0;
        while (auto slot = pipeline.acquire(0s)) {
            slot->upload(&sent, 1);
            slot->stream().launch(add, curail_linear(1), in(slot->input()), out(slot->output()),
                                  uint32_t{100}, uint64_t{1});
            slot->submit(1);
            sent++;
        }
        pipeline.close();
        while (auto length = pipeline.receive(&result, 1)) {
            EXPECT(*length == 1 && result == 100 + received++);
        }
        EXPECT(sent == 3 && received == 3);
    }

    void a_pipeline_tells_late_from_closed() const {
        const curail_pipeline_options one_slot{sizeof one_slot, 1};
        Pipeline<uint32_t> pipeline(context, 1, 1, &one_slot);
        uint32_t result = 0;
        auto is_late = [](const auto &got) { return !got && got == std::nullopt && !got.closed(); };
        auto is_end = [](const auto &got) { return !got && got != std::nullopt && got.closed(); };

        Slot<uint32_t, uint32_t> slot = *pipeline.acquire();
        for (Timeout timeout : {0ms, 1ms}) {
            EXPECT(is_late(pipeline.acquire(timeout)));
            EXPECT(is_late(pipeline.receive(&result, 1, timeout)));
        }
        pipeline.close();
        EXPECT(is_end(pipeline.acquire()) && is_end(pipeline.acquire(0s)));
        EXPECT(is_late(pipeline.receive(&result, 1, 0s)));

        slot.stream().fill(slot.output(), 7);
        slot.submit(1);
        EXPECT(throws(CURAIL_ERROR_INVALID_ARGUMENT, "room",
                      [&] { (void)pipeline.receive(&result, 0); }));
        size_t received = 0;
        for (;;) {
            auto length = pipeline.receive(&result, 1, 1ms);
            if (length.closed()) break;
            if (length == std::nullopt) continue;  // Not in time.
            received += *length;
        }
        EXPECT(received == 1 && result == 7 && is_end(pipeline.receive(&result, 1, 0s)));
    }

    void an_open_scope_does_not_pass_for_a_pipelines_end() const {
        // So large an output is downloaded only when it is received.
        const curail_pipeline_options one_slot{sizeof one_slot, 1};
        Pipeline<uint32_t> pipeline(context, 1, 16 << 20, &one_slot);
        auto slot = pipeline.acquire();
        Range<uint32_t> output = slot->output();
        slot->submit(1);
        one.scope({writes(output)}, [&](CUstream_st *) {
            uint32_t result = 0;
            EXPECT(throws(CURAIL_ERROR_BUSY, "scope", [&] { (void)pipeline.receive(&result, 1); }));
        });
    }

    void a_race_names_the_callers_lines() const {
        check(curail_check_start());
        Buffer<uint32_t> x(context, 1), y(context, 1);
        check(curail_buffer_set_policy(x.get().buffer, CURAIL_POLICY_MANUAL));
        x.set_label("scores");
        const int line = __LINE__;
        one.fill(x, 1);
        other.launch(add, curail_linear(1), in(x), out(y), uint32_t{1}, uint64_t{1});

        curail_race race{};
        race.struct_size = sizeof race;
        check(curail_check_take_race(&race));
        EXPECT(contains(race.buffer, "scores"));
        EXPECT(contains(race.text, "wrapper.cpp:" + std::to_string(line + 1)));
        EXPECT(contains(race.text, "wrapper.cpp:" + std::to_string(line + 2)));
    }
};

}  // namespace

int main(int argc, char **argv) {
    EXPECT(argc == 2 && curail_version() == CURAIL_VERSION);
    const Tests tests{argv[1]};
    tests.work_orders_itself();
    tests.failures_throw();
    tests.each_handle_has_one_owner();
    tests.a_view_holds_its_range();
    tests.a_scope_orders_foreign_work_and_always_ends();
    tests.a_capture_replays_or_is_cancelled();
    tests.a_pipeline_gives_results_in_order();
    tests.a_pipeline_tells_late_from_closed();
    tests.an_open_scope_does_not_pass_for_a_pipelines_end();
    tests.a_race_names_the_callers_lines();
}
