// One compiled program of an exported file.
#pragma once

#include <fxhooks/detail/manifest.h>
#include <fxhooks/detail/tap.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fxhooks::detail {

class Program {
  using Loader = torch::inductor::AOTIModelPackageLoader;

 public:
  Program(const std::string& file, const std::string& name) {
    TORCH_CHECK(std::filesystem::is_regular_file(file), "There is no file '", file,
                "'. Give the path that fxhooks.export wrote.");
    // The format is checked before any of the file's code is loaded.
    manifest_ =
        ManifestReader(
            loading(file, [&] { return Loader::load_metadata_from_package(file, name); }), file)
            .read();
    register_tap();
    loader_ = loading(file, [&] { return std::make_unique<Loader>(file, name); });
  }

  const Manifest& manifest() const { return manifest_; }

  /// The batch size, if the program has one. The compiled code checks nothing itself.
  std::optional<std::int64_t> check(const Tensors& inputs) const {
    TORCH_CHECK(inputs.size() == manifest_.inputs.size(), "The model takes ",
                manifest_.inputs.size(), " tensors, but was given ", inputs.size(),
                ". Pass the tensors of the example arguments, in their order.");
    std::optional<std::int64_t> batch;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& expected = manifest_.inputs[i];
      TORCH_CHECK(fits(inputs[i], expected, batch), "Input ", i, " must be a dense ",
                  describe_expected(expected), ", but is ", describe(inputs[i]),
                  batch ? c10::str(", with batch = ", *batch) : "",
                  ". Convert it, or export the model with such an example.");
    }
    TORCH_CHECK(batch != 0, "The batch is empty. An exported model needs at least one sample.");
    return batch;
  }

  Tensors run(const Tensors& inputs, const std::vector<PointHooks>& hooks) {
    const at::NoGradGuard no_grad;
    Run run(manifest_, hooks);
    Tensors arguments{run.address()};
    for (const auto& input : inputs) {
      // The compiled code reads raw memory, laid out as the example was.
      arguments.push_back(input.detach().resolve_conj().resolve_neg().contiguous());
    }
    Tensors outputs;
    try {
      outputs = loader_->run(arguments);
    } catch (...) {
      run.rethrow();
      throw;
    }
    run.rethrow();
    TORCH_CHECK(run.reached_every_site(), "The model ran without its hooks, as other code in this ",
                "process defines fxhooks::tap. Call fxhooks.export in a process of its own.");
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (manifest_.inputs[i].changed_in_place) {
        inputs[i].copy_(arguments[i + 1]);
      }
    }
    outputs.pop_back();  // It only keeps the taps from being optimised away.
    return outputs;
  }

  /// Catches up with what the model's other program did to the buffers.
  void take_state_from(Program& other) {
    if (other.manifest_.state.empty()) {
      return;
    }
    const auto theirs = other.loader_->get_runner()->extract_constants_map(false);
    const auto ours = loader_->get_runner()->extract_constants_map(false);
    // Unlike NoGradGuard, it also allows this if the model was loaded in inference mode.
    const c10::InferenceMode inference;
    for (const auto& name : other.manifest_.state) {
      if (theirs.contains(name) && ours.contains(name)) {
        ours.at(name).copy_(theirs.at(name));
      }
    }
  }

 private:
  template <typename Load>
  static auto loading(const std::string& file, Load load) -> decltype(load()) {
    const auto message = "Cannot load '" + file + "'. It must be a whole file from " +
                         "fxhooks.export, written for this kind of machine and for this " +
                         "libtorch. The cause: ";
    try {
      return load();
    } catch (const c10::Error& error) {
      C10_THROW_ERROR(Error, message + error.msg());
    } catch (const std::exception& error) {
      C10_THROW_ERROR(Error, message + error.what());
    }
  }

  static bool fits(const at::Tensor& tensor, const Manifest::Input& expected,
                   std::optional<std::int64_t>& batch) {
    if (!tensor.defined() || tensor.layout() != at::kStrided ||
        c10::getDtypeNames(tensor.scalar_type()).first != expected.dtype ||
        tensor.device().str() != expected.device ||
        static_cast<std::size_t>(tensor.dim()) != expected.sizes.size()) {
      return false;
    }
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const bool is_batch = expected.sizes[dim] == Manifest::kBatch;
      if (is_batch && !batch) {
        batch = tensor.size(dim);
      }
      if (tensor.size(dim) != (is_batch ? *batch : expected.sizes[dim])) {
        return false;
      }
    }
    return true;
  }

  static std::string describe_expected(const Manifest::Input& input) {
    std::vector<std::string> sizes;
    for (const auto size : input.sizes) {
      sizes.push_back(size == Manifest::kBatch ? "batch" : std::to_string(size));
    }
    return input.dtype + "[" + c10::Join(", ", sizes) + "] on " + input.device;
  }

  Manifest manifest_;
  std::unique_ptr<Loader> loader_;
};

}  // namespace fxhooks::detail
