// Sharing work out among threads: those of PyTorch's own operators, or else some that live for one call.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "simd.h"

#ifdef __linux__
#include <unistd.h>

// The OpenMP libraries of GCC, Clang and Intel all have these. They are null unless PyTorch has loaded one.
extern "C" __attribute__((weak)) void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);
extern "C" __attribute__((weak)) int omp_get_max_threads();
#endif

// The process in which OpenMP can be used. In a fork of it, OpenMP would wait for ever for threads that are gone.
inline Index openmp_process = 0;

// Call `work()` on this thread and on others at once, `count` of them or more if the system has that many.
template <class Work>
void on_threads(Index count, Work work) {
    if (count <= 1) return work();
#ifdef __linux__
    if (GOMP_parallel && omp_get_max_threads && getpid() == openmp_process) {
        Index team = std::max<Index>(count, omp_get_max_threads());  // A smaller team would end the other threads.
        return GOMP_parallel([](void* each) { (*static_cast<Work*>(each))(); }, &work, team, 0);
    }
#endif
    std::vector<std::thread> others;
    try {
        while (Index(others.size()) + 1 < count) others.emplace_back(work);
    } catch (const std::exception&) {  // The system has no more threads, so those that started do all the work.
    }
    work();
    for (std::thread& other : others) other.join();
}

// Call `body(task, worker)` for each task, where `worker < threads`. A result must not depend on the worker.
//
// Each worker has its own range of tasks, and helps with the others' when that is done. So they write far apart:
// threads that touch the same new page all have to wait while the system clears it.
inline void parallel_for(Index tasks, Index threads, const std::function<void(Index, Index)>& body) {
    Index workers = std::min(threads, tasks);
    std::vector<std::atomic<Index>> taken(workers);
    std::atomic<Index> started{0};
    on_threads(workers, [&] {
        Index worker = started++;
        for (Index turn = 0; worker < workers && turn < workers; turn++) {
            Index owner = (worker + turn) % workers;
            Range range = Range{0, tasks}.part(owner, workers);
            for (Index i = taken[owner]++; i < range.size(); i = taken[owner]++) body(range.begin + i, worker);
        }
    });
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
