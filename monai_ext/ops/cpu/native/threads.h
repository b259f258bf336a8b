// Threads that live for one call. With no pool, nothing spins between calls, nothing is lost in a fork, and two callers
// share nothing.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "simd.h"

// Call `body(task, worker)` for each task, where `worker < threads`. A result must not depend on the worker.
//
// Each worker has its own range of tasks, and helps with the others' when that is done. So they write far apart:
// threads that touch the same new page all have to wait while the system clears it.
inline void parallel_for(Index tasks, Index threads, const std::function<void(Index, Index)>& body) {
    Index workers = std::min(threads, tasks);
    std::vector<std::atomic<Index>> taken(workers);
    auto work = [&](Index worker) {
        for (Index turn = 0; turn < workers; turn++) {
            Index owner = (worker + turn) % workers;
            Range range = Range{0, tasks}.part(owner, workers);
            for (Index i = taken[owner]++; i < range.size(); i = taken[owner]++) body(range.begin + i, worker);
        }
    };
    std::vector<std::thread> others;
    try {
        for (Index worker = 1; worker < workers; worker++) others.emplace_back(work, worker);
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
