// Threads that live for one call. With no pool, nothing spins between calls, nothing is lost in a fork, and two callers
// share nothing.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "simd.h"

// Call `body(task, worker)` for each task, where `worker < threads`. A free worker takes the next task, so a result
// must not depend on the worker.
inline void parallel_for(Index tasks, Index threads, const std::function<void(Index, Index)>& body) {
    std::atomic<Index> next{0};
    auto work = [&](Index worker) {
        for (Index task = next++; task < tasks; task = next++) body(task, worker);
    };
    std::vector<std::thread> others;
    try {
        for (Index worker = 1; worker < std::min(threads, tasks); worker++) others.emplace_back(work, worker);
    } catch (const std::exception&) {  // The system has no more threads, so those that started do all the work.
    }
    work(0);
    for (std::thread& other : others) other.join();
}

// Lays buffers out one after another in the scratch memory, and counts its floats.
struct Layout {
    Index size = 0;

    Index add(Index floats) {
        Index start = size;
        size += spaced(floats);
        return start;
    }
    // An odd number of cache lines, so that buffers this far apart don't compete for one set of the cache.
    static Index spaced(Index floats) { return (ceil_div(floats, CACHE_LINE / 4) | 1) * (CACHE_LINE / 4); }
};
