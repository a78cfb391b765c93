// Threads that each start on their own share of the tasks, and then take what is left of the others'.
//
// Own shares keep a thread reading memory in order. Taking from others matters because the gRPC loop
// shares the cores: everyone would otherwise wait for whichever thread was interrupted.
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
  explicit ThreadPool(int threads) : shares_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
    } catch (...) {
      close();
      throw;
    }
  }

  ~ThreadPool() { close(); }

  int size() const { return int(shares_.size()); }

  // Calls body(task, thread) for every task below `count`. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    if (count == 0) return;
    if (count == 1) return body(0, 0);
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); };
    const uint64_t target = done_.load(std::memory_order_relaxed) + count;
    for (int thread = size() - 1; thread >= 0; --thread) {
      const auto edge = [&](int64_t index) { return (index * count + size() - 1) / size(); };
      shares_[thread].offer(edge(thread), edge(thread + 1));
    }
    round_.fetch_add(1, std::memory_order_release);
    take_tasks(0);
    for (int spins = 0; done_.load(std::memory_order_acquire) != target;) relax(spins);
  }

 private:
  enum class State { kAsleep, kAwake, kClosed };

  // Tickets only ever count up. Holding one keeps `run` from returning, and so keeps its body valid.
  class alignas(128) Share {
   public:
    void offer(uint64_t first_task, uint64_t end_task) {
      ticket_of_task_0_ = end_.load(std::memory_order_relaxed) - first_task;
      end_.store(ticket_of_task_0_ + end_task, std::memory_order_release);
    }

    // A task, or -1.
    int take() {
      uint64_t ticket = next_.load(std::memory_order_relaxed);
      do {
        if (ticket >= end_.load(std::memory_order_acquire)) return -1;
      } while (!next_.compare_exchange_weak(ticket, ticket + 1, std::memory_order_relaxed));
      return int(ticket - ticket_of_task_0_);
    }

   private:
    std::atomic<uint64_t> next_{0}, end_{0};
    uint64_t ticket_of_task_0_ = 0;
  };

  void take_tasks(int thread) {
    int finished = 0;
    for (int offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(thread + offset) % size()];
      for (int task; (task = share.take()) >= 0; ++finished) call_(body_, task, thread);
    }
    if (finished) done_.fetch_add(finished, std::memory_order_release);
  }

  void work(int thread) {
    uint64_t seen = 0;
    for (int spins = 0;;) {
      if (const uint64_t round = round_.load(std::memory_order_acquire); round != seen) {
        seen = round;
        take_tasks(thread);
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

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  alignas(128) std::atomic<State> state_{State::kAsleep};
  std::atomic<uint64_t> round_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<uint64_t> done_{0};
};

}  // namespace tokenwire
