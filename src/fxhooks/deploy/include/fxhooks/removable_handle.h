// The handle that every register_*_hook returns.
#pragma once

#include <functional>
#include <utility>

namespace fxhooks {

/// Removes one hook. As in Python, dropping the handle leaves the hook in place.
class RemovableHandle {
 public:
  RemovableHandle() = default;
  explicit RemovableHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  /// Safe to call twice, from any thread, inside a hook, and after the module is gone.
  void remove() const {
    // A copy, since the hook that this destroys may own the handle.
    if (auto remove = remove_) {
      remove();
    }
  }

 private:
  std::function<void()> remove_;
};

}  // namespace fxhooks
