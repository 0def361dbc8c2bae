// Carries hooks into the children of a cloned parent.
//
// Cloneable::clone builds fresh children with reset(), and fills each through a final function:
//   static_cast<LinearImpl&>(fresh) = *original.clone();
// That copies only LinearImpl's members, so the hooks stay on the temporary clone. A clone
// therefore signs a member that is copied, the label that its parameter table uses in error
// messages. When it dies, it hands its hooks to the module that has just taken on that label.
#pragma once

#include <torch/ordered_dict.h>
#include <torch/types.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_set>
#include <utility>

namespace fxhooks::detail {

template <typename Hooks>
class CloneRelay {
 public:
  using Parameters = torch::OrderedDict<std::string, torch::Tensor>;

  CloneRelay(Parameters& parameters, Hooks& hooks)
      : parameters_(parameters), hooks_(hooks), label_(parameters.key_description()) {
    std::lock_guard lock(registry().mutex);
    registry().members.insert(this);
  }

  CloneRelay(const CloneRelay&) = delete;

  CloneRelay& operator=(const CloneRelay& other) {
    std::lock_guard lock(registry().mutex);
    label_ = other.label_;
    is_clone_ = false;
    return *this;
  }

  ~CloneRelay() {
    if (auto* heir = leave()) {
      heir->hooks_.inherit(hooks_);
    }
  }

  void sign_as_clone() {
    std::lock_guard lock(registry().mutex);
    label_ = "Parameter (of clone " + std::to_string(++registry().clones) + ")";
    is_clone_ = true;
    Parameters signed_parameters(label_);
    signed_parameters.update(parameters_);
    parameters_ = std::move(signed_parameters);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_set<CloneRelay*> members;
    std::uint64_t clones = 0;
  };

  static Registry& registry() {
    static auto* const instance = new Registry;  // Never freed: modules may be static too.
    return *instance;
  }

  CloneRelay* leave() {
    std::lock_guard lock(registry().mutex);
    registry().members.erase(this);
    if (!is_clone_ || thread_ != std::this_thread::get_id()) {
      return nullptr;
    }
    for (auto* other : registry().members) {
      if (other->thread_ == thread_ && other->label_ != label_ &&
          other->parameters_.key_description() == label_) {
        other->label_ = label_;
        return other;
      }
    }
    return nullptr;
  }

  Parameters& parameters_;
  Hooks& hooks_;
  std::string label_;  // The label that goes with `hooks_`.
  bool is_clone_ = false;
  const std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace fxhooks::detail
