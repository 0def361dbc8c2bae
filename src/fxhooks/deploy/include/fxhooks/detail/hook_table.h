// An ordered list of hooks that may change while it is being run.
#pragma once

#include <fxhooks/removable_handle.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

namespace fxhooks::detail {

template <typename... Args>
class HookTable {
 public:
  struct Entry {
    std::uint64_t id;  // Counts this table's registrations.
    std::function<void(Args...)> call;
  };
  using Snapshot = std::vector<Entry>;

  HookTable() = default;

  /// The copy has the same hooks, and the original's handles do not reach it.
  HookTable(const HookTable& other) { inherit(other); }

  HookTable& operator=(const HookTable& other) {
    state_ = HookTable(other).state_;
    return *this;
  }

  template <typename Hook>
  RemovableHandle add(Hook hook, bool prepend) {
    static_assert(std::is_invocable_v<Hook&, Args...>,
                  "This hook does not take the arguments that hooks of its kind are given.");
    static_assert(std::is_void_v<std::invoke_result_t<Hook&, Args...>>,
                  "A hook returns nothing. To replace a value, assign to its reference argument.");
    // Shared, so that a hook keeps one state across snapshots and outlives its own removal.
    auto call = [shared = std::make_shared<Hook>(std::move(hook))](Args... args) {
      std::invoke(*shared, args...);
    };
    std::lock_guard lock(state_->mutex);
    auto& entries = state_->entries;
    const auto id = state_->next_id++;
    entries.insert(prepend ? entries.begin() : entries.end(), Entry{id, std::move(call)});
    return RemovableHandle([weak = std::weak_ptr(state_), id] {
      if (auto state = weak.lock()) {
        state->erase(id);
      }
    });
  }

  Snapshot snapshot() const {
    std::lock_guard lock(state_->mutex);
    return state_->entries;
  }

  bool empty() const {
    std::lock_guard lock(state_->mutex);
    return state_->entries.empty();
  }

  /// As in Python, a hook added or removed meanwhile takes effect at the next call.
  void run(Args... args) const {
    for (const auto& entry : snapshot()) {
      entry.call(args...);
    }
  }

  /// Takes over the hooks of `source`. Hooks already here come from the `reset()` that also made
  /// the first ones of `source`, and stand in for those: they may refer to their own parent.
  void inherit(const HookTable& source) {
    Snapshot entries;  // Declared first, so that hooks are destroyed outside the lock.
    std::scoped_lock lock(state_->mutex, source.state_->mutex);
    for (const auto& entry : source.state_->entries) {
      const auto own = state_->find(entry.id);
      entries.push_back(own == state_->entries.end() ? entry : *own);
    }
    state_->entries.swap(entries);
    state_->next_id = std::max(state_->next_id, source.state_->next_id);
  }

 private:
  struct State {
    auto find(std::uint64_t id) {
      return std::find_if(entries.begin(), entries.end(),
                          [id](const Entry& entry) { return entry.id == id; });
    }

    void erase(std::uint64_t id) {
      Entry removed{};  // Destroyed outside the lock: its destructor may remove other hooks.
      std::lock_guard lock(mutex);
      if (const auto found = find(id); found != entries.end()) {
        removed = std::move(*found);
        entries.erase(found);
      }
    }

    std::mutex mutex;
    Snapshot entries;
    std::uint64_t next_id = 0;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace fxhooks::detail
