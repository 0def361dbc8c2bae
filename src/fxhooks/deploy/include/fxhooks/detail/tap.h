// The operator fxhooks::tap, through which a compiled program calls hooks. See deploy/taps.py.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fxhooks/detail/hook_table.h>
#include <fxhooks/detail/manifest.h>
#include <torch/library.h>

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

namespace fxhooks::detail {

using Tensors = std::vector<at::Tensor>;

struct PointHooks {
  HookTable<Tensors&> before;
  HookTable<Tensors&> after;
};

inline std::string describe(const at::Tensor& tensor) {
  return tensor.defined() ? c10::str(c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes(),
                                     " on ", tensor.device())
                          : "an undefined tensor";
}

inline std::string describe_path(const std::string& path) {
  return path.empty() ? "the root module" : "module '" + path + "'";
}

/// One run of a model. The program gets its address as an input and hands it to every tap, so
/// models, threads and shared libraries have no state in common.
class Run {
 public:
  Run(const Manifest& manifest, const std::vector<PointHooks>& hooks)
      : manifest_(manifest), hooks_(hooks) {}
  virtual ~Run() = default;

  at::Tensor address() { return at::full({1}, reinterpret_cast<std::intptr_t>(this), at::kLong); }

  /// Returns the values to go on with, then a flag for each: is it still the tensor it was?
  /// Virtual, since the operator may have been registered by another shared library.
  virtual Tensors tap(at::TensorList tensors, std::int64_t site) {
    ++taps_;
    Tensors values = tensors.vec();
    auto kept = at::ones({static_cast<std::int64_t>(tensors.size()) + 1}, at::kBool);
    // An exception would lose its type on the way through the program, so it waits here.
    try {
      if (!error_) {
        values = run_hooks(tensors, manifest_.sites.at(site), kept.data_ptr<bool>());
      }
    } catch (...) {
      error_ = std::current_exception();
    }
    // The program overwrites the buffers that it is given, and hooks may have kept theirs.
    values = copies(values);
    values.push_back(std::move(kept));
    return values;
  }

  void rethrow() const {
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

  bool reached_every_site() const { return taps_ == manifest_.sites.size(); }

 private:
  static Tensors copies(at::TensorList tensors) {
    Tensors result;
    for (const auto& tensor : tensors) {
      result.push_back(at::empty(tensor.sizes(), tensor.options()).copy_(tensor));
    }
    return result;
  }

  Tensors run_hooks(at::TensorList tensors, const Manifest::Site& site, bool* kept) const {
    const auto& point = hooks_[site.module];
    const auto hooks = (site.is_output ? point.after : point.before).snapshot();
    if (hooks.empty()) {
      return tensors.vec();
    }
    const auto shown = copies(tensors);
    auto values = shown;
    for (const auto& hook : hooks) {
      hook.call(values);
      check_replacements(values, tensors, site);
    }
    for (std::size_t i = 0; i < shown.size(); ++i) {
      TORCH_CHECK(!site.shared.at(i) || same_bytes(shown[i], tensors[i]), culprit(site),
                  " changed tensor ", i, " in place. The model also reads that tensor elsewhere, ",
                  "where a compiled program cannot show the change. Assign a new tensor instead.");
      kept[i] = values[i].is_set_to(shown[i]);
    }
    return values;
  }

  void check_replacements(const Tensors& values, at::TensorList originals,
                          const Manifest::Site& site) const {
    TORCH_CHECK(values.size() == originals.size(), culprit(site), " left ", values.size(),
                " tensors where there were ", originals.size(), ". Keep their number.");
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto& value = values[i];
      const auto& original = originals[i];
      TORCH_CHECK(value.defined() && value.layout() == at::kStrided &&
                      value.sizes() == original.sizes() && value.dtype() == original.dtype() &&
                      value.device() == original.device(),
                  culprit(site), " replaced tensor ", i, ", ", describe(original), ", with ",
                  describe(value), ". A compiled program needs a dense tensor of the same shape, ",
                  "dtype and device.");
    }
  }

  /// Bytes and not values, as NaN differs from itself.
  static bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.contiguous().as_strided({tensor.numel()}, {1}).view(at::kByte);
    };
    return at::equal(bytes(a), bytes(b));
  }

  std::string culprit(const Manifest::Site& site) const {
    return (site.is_output ? "A forward hook of " : "A pre-hook of ") +
           describe_path(manifest_.points[site.module].path);
  }

  const Manifest& manifest_;
  const std::vector<PointHooks>& hooks_;
  std::size_t taps_ = 0;
  std::exception_ptr error_;
};

inline Tensors tap(at::TensorList items, const at::Tensor& run, std::int64_t site) {
  const auto address = static_cast<std::intptr_t>(run.item<std::int64_t>());
  TORCH_CHECK(address != 0, "Run a file that fxhooks.export wrote with fxhooks::Model.");
  return reinterpret_cast<Run*>(address)->tap(items.slice(0, items.size() - 1), site);
}

/// Not TORCH_LIBRARY, which would define the operator again in every source file.
inline void register_tap() {
  [[maybe_unused]] static const auto* const library = []() -> torch::Library* {
    if (c10::Dispatcher::singleton().findSchema({"fxhooks::tap", ""})) {
      return nullptr;
    }
    auto* fragment =
        new torch::Library(torch::Library::FRAGMENT, "fxhooks", std::nullopt, __FILE__, __LINE__);
    fragment->def("tap(Tensor[] items, Tensor run, int site) -> Tensor[]");
    fragment->impl("tap", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &tap));
    return fragment;
  }();
}

}  // namespace fxhooks::detail
