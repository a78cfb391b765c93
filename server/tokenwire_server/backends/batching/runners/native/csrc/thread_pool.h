// Threads that take tasks one at a time. The gRPC loop shares the cores, so equal shares would leave
// everyone waiting for whichever thread was interrupted.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenwire {

class ThreadPool {
 public:
  // Workers spin while one of these exists, and sleep otherwise, so that an idle server uses no CPU.
  class Awake {
   public:
    explicit Awake(ThreadPool& pool) : pool_(pool) { pool_.set(State::kAwake); }
    ~Awake() { pool_.set(State::kAsleep); }

   private:
    ThreadPool& pool_;
  };

  // The calling thread is thread 0.
  explicit ThreadPool(int threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
    } catch (...) {
      close();
      throw;
    }
  }

  ~ThreadPool() { close(); }

  int size() const { return int(workers_.size()) + 1; }

  // Calls body(task, thread) for every task below `count`. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    if (count == 0) return;
    if (count == 1) return body(0, 0);
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); };
    first_ = end_.load(std::memory_order_relaxed);
    const uint64_t end = first_ + count;
    end_.store(end, std::memory_order_release);
    while (run_one(0)) {}
    for (int spins = 0; done_.load(std::memory_order_acquire) != end;) relax(spins);
  }

 private:
  enum class State { kAsleep, kAwake, kClosed };

  // Tickets only ever count up. Holding one keeps `run` from returning, and so keeps its body valid.
  bool run_one(int thread) {
    uint64_t ticket = next_.load(std::memory_order_relaxed);
    do {
      if (ticket >= end_.load(std::memory_order_acquire)) return false;
    } while (!next_.compare_exchange_weak(ticket, ticket + 1, std::memory_order_relaxed));
    call_(body_, int(ticket - first_), thread);
    done_.fetch_add(1, std::memory_order_release);
    return true;
  }

  void work(int thread) {
    for (int spins = 0;;) {
      if (run_one(thread)) {
        spins = 0;
      } else if (state_.load(std::memory_order_relaxed) == State::kAwake) {
        relax(spins);
      } else {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return state_ != State::kAsleep; });
        if (state_ == State::kClosed) return;
      }
    }
  }

  // A long wait means that a thread with work has lost its core, perhaps to this one.
  static void relax(int& spins) {
    if (spins == 256) return std::this_thread::yield();
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  void set(State state) {
    {
      std::lock_guard lock(mutex_);
      state_ = state;
    }
    changed_.notify_all();
  }

  void close() {
    set(State::kClosed);
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<State> state_{State::kAsleep};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  uint64_t first_ = 0;
  std::atomic<uint64_t> end_{0};
  alignas(64) std::atomic<uint64_t> next_{0};
  alignas(64) std::atomic<uint64_t> done_{0};
};

}  // namespace tokenwire
