// Hooks for models that fxhooks.export wrote.
#pragma once

#include <c10/util/ScopeExit.h>
#include <fxhooks/detail/program.h>
#include <fxhooks/removable_handle.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace fxhooks {

/// An exported model, with hooks of its own.
///
///     fxhooks::Model model("resnet.pt2");
///     model.register_forward_hook("layer1", [](std::vector<at::Tensor>& outputs) { ... });
///     std::vector<at::Tensor> result = model.run({images});
class Model {
 public:
  explicit Model(const std::filesystem::path& file)
      : program_(file.string(), "model"), hooks_(program_.manifest().points.size()) {
    if (program_.manifest().batch_of_one == "separate") {
      batch_of_one_.emplace(file.string(), "batch_of_one");
    }
  }

  /// The paths that take hooks, in the order of Python's `named_modules`. "" is the root.
  std::vector<std::string> hook_points() const {
    std::vector<std::string> paths;
    for (const auto& point : program_.manifest().points) {
      paths.push_back(point.path);
    }
    return paths;
  }

  /// `hook(std::vector<at::Tensor>& inputs)` runs before each call of the module at `path`.
  template <typename Hook>
  RemovableHandle register_forward_pre_hook(const std::string& path, Hook hook,
                                            bool prepend = false) {
    return hooks_at(path).before.add(std::move(hook), prepend);
  }

  /// `hook(std::vector<at::Tensor>& outputs)` runs after each call of the module at `path`.
  template <typename Hook>
  RemovableHandle register_forward_hook(const std::string& path, Hook hook, bool prepend = false) {
    return hooks_at(path).after.add(std::move(hook), prepend);
  }

  /// Takes the tensors of the model's arguments and returns those of its result, depth first.
  /// Calls from several threads take turns.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) {
    auto& program = program_for(inputs);
    TORCH_CHECK(turn_->owner != std::this_thread::get_id(),
                "A hook ran the model that called it. Load a second Model for the hook to run.");
    const std::lock_guard lock(turn_->mutex);
    turn_->owner = std::this_thread::get_id();
    const auto release = c10::make_scope_exit([this] { turn_->owner = std::thread::id(); });
    const bool is_main = &program == &program_;
    if (std::exchange(main_ran_last_, is_main) != is_main) {
      program.take_state_from(is_main ? *batch_of_one_ : program_);
    }
    return program.run(inputs, hooks_);
  }

 private:
  struct Turn {
    std::mutex mutex;
    std::atomic<std::thread::id> owner;
  };

  detail::PointHooks& hooks_at(const std::string& path) {
    const auto& points = program_.manifest().points;
    const auto found = std::find_if(points.begin(), points.end(),
                                    [&](const auto& point) { return point.path == path; });
    TORCH_CHECK(found != points.end(), "The model has no hook point '", path, "'. It has ",
                points.empty() ? "none" : "'" + c10::Join("', '", hook_points()) + "'",
                ". To add one, name it in the where= of fxhooks.export.");
    return hooks_[found->module];
  }

  detail::Program& program_for(const std::vector<at::Tensor>& inputs) {
    if (program_.check(inputs) != 1) {
      return program_;
    }
    TORCH_CHECK(program_.manifest().batch_of_one != "refused",
                "The model fails on a batch of one, in Python too. Give it more samples.");
    return batch_of_one_ ? *batch_of_one_ : program_;
  }

  detail::Program program_;
  std::optional<detail::Program> batch_of_one_;
  bool main_ran_last_ = true;
  std::vector<detail::PointHooks> hooks_;
  std::unique_ptr<Turn> turn_ = std::make_unique<Turn>();
};

}  // namespace fxhooks
