// Prints the bytes a second that THREADS threads can read from memory, in the best of several patterns.
// usage: bandwidth THREADS
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

struct alignas(64) Line { uint64_t words[8]; };
constexpr size_t kBytes = size_t(2) << 30;  // far more than any cache holds
volatile uint64_t sink;

// Reading one word fetches its whole line, and leaves the core nothing else to wait for.
void read_lines(const Line* lines, size_t count, int streams, int lines_ahead) {
  uint64_t seen = 0;
  const size_t length = count / streams;
  for (size_t at = 0; at < length; ++at) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(lines + stream * length + at + lines_ahead);
      seen |= lines[stream * length + at].words[0];
    }
  }
  sink = seen;
}

int main(int, char** arguments) {
  const int thread_count = std::atoi(arguments[1]);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
#if defined(MADV_HUGEPAGE)
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kBytes);
  // Not a power of two, which would put the streams in the same cache sets.
  const size_t share = kBytes / sizeof(Line) / thread_count / 1001 * 1000;
  double best = 0;
  for (const int streams : {1, 2, 4, 8}) {
    for (const int lines_ahead : {0, 8, 16, 32}) {
      const auto started = std::chrono::steady_clock::now();
      std::vector<std::thread> threads;
      for (int thread = 0; thread < thread_count; ++thread) {
        threads.emplace_back(read_lines, static_cast<Line*>(memory) + thread * share, share, streams, lines_ahead);
      }
      for (std::thread& thread : threads) thread.join();
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
      best = std::max(best, share * thread_count * sizeof(Line) / seconds.count());
    }
  }
  std::printf("%.0f\n", best);
}
