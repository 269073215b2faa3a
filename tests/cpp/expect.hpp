// What the tests of curail.hpp and curail.cuh share.
#ifndef EXPECT_HPP
#define EXPECT_HPP

#include <curail.hpp>

#include <cstdio>
#include <cstdlib>

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__, __LINE__)

inline void expect(bool holds, const char *condition, int line) {
    if (holds) return;
    std::fprintf(stderr, "line %d: expected %s\n", line, condition);
    std::exit(1);
}

inline bool contains(std::string_view text, std::string_view part) {
    return text.find(part) != text.npos;
}

template <class Body>
bool throws(curail_status status, std::string_view words, Body body) {
    try {
        body();
    } catch (const curail::Error &error) {
        if (error.status() == status && contains(error.what(), words)) return true;
        std::fprintf(stderr, "%s: %s\n", error.status_name(), error.what());
    }
    return false;
}

template <class T>
std::vector<T> read(const curail::StreamRef &stream, const curail::Range<T> &range) {
    std::vector<T> elements(range.size());
    stream.download(elements, range);
    return elements;
}

#endif
