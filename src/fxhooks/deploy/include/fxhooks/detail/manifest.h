// What fxhooks.export records about a compiled program. deploy/package.py writes it.
#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <sstream>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace fxhooks::detail {

/// Every format from 1 to this one can be read.
inline constexpr std::int64_t kNewestFormat = 1;

struct Manifest {
  static constexpr std::int64_t kBatch = -1;

  struct Input {
    std::string dtype;
    std::string device;
    bool changed_in_place = false;
    std::vector<std::int64_t> sizes;  // With kBatch for the batch size.
  };

  /// A hook point. A module with two paths has two, with the same `module`.
  struct Point {
    std::string path;
    std::size_t module = 0;
  };

  /// One side of one call of a module.
  struct Site {
    std::size_t module = 0;
    bool is_output = false;
    std::vector<bool> shared;  // For each tensor: does other code read its memory later?
  };

  std::vector<Input> inputs;
  std::vector<Point> points;
  std::vector<Site> sites;
  std::vector<std::string> state;  // The buffers that a run changes.
  std::string batch_of_one;        // "same", "separate" (in a program of its own) or "refused".
};

class ManifestReader {
 public:
  ManifestReader(std::unordered_map<std::string, std::string> metadata, std::string file)
      : metadata_(std::move(metadata)), file_(std::move(file)) {}

  Manifest read() const {
    TORCH_CHECK(metadata_.contains("fxhooks.format"), "'", file_,
                "' has no hook points, as fxhooks.export did not write it. Export it with that.");
    const auto format = number("format");
    TORCH_CHECK(format >= 1 && format <= kNewestFormat, "'", file_, "' is in format ", format,
                ", and these headers read formats up to ", kNewestFormat,
                ". Build the program with the fxhooks that exported it, or a later one.");
    Manifest manifest;
    manifest.batch_of_one = text("batch_of_one");
    for (const auto& key : keys("input")) {
      manifest.inputs.push_back({text(key + "dtype"), text(key + "device"),
                                 number(key + "changed_in_place") != 0, numbers(key + "sizes")});
    }
    const auto points = keys("point");
    for (const auto& key : points) {
      manifest.points.push_back({text(key + "path"), index(key + "module", points.size())});
    }
    for (const auto& key : keys("site")) {
      const auto shared = numbers(key + "shared");
      manifest.sites.push_back({index(key + "module", points.size()),
                                number(key + "is_output") != 0,
                                std::vector<bool>(shared.begin(), shared.end())});
    }
    for (const auto& key : keys("state")) {
      manifest.state.push_back(text(key + "name"));
    }
    return manifest;
  }

 private:
  void require(bool sound, const std::string& key) const {
    TORCH_CHECK(sound, "'", file_, "' is damaged: its entry '", key,
                "' is missing or invalid. Export the model again.");
  }

  const std::string& text(const std::string& key) const {
    const auto found = metadata_.find("fxhooks." + key);
    require(found != metadata_.end(), key);
    return found->second;
  }

  std::vector<std::int64_t> numbers(const std::string& key) const {
    std::istringstream stream(text(key));
    std::vector<std::int64_t> result;
    for (std::int64_t value = 0; stream >> value;) {
      result.push_back(value);
    }
    require(stream.eof(), key);
    return result;
  }

  std::int64_t number(const std::string& key) const {
    const auto values = numbers(key);
    require(values.size() == 1, key);
    return values[0];
  }

  std::size_t index(const std::string& key, std::size_t end) const {
    const auto value = static_cast<std::size_t>(number(key));
    require(value < end, key);
    return value;
  }

  /// The prefixes of the records of one kind: "input.0.", "input.1." and so on.
  std::vector<std::string> keys(const std::string& kind) const {
    std::vector<std::string> result;
    for (std::size_t i = 0, count = index(kind + "s", metadata_.size()); i < count; ++i) {
      result.push_back(kind + "." + std::to_string(i) + ".");
    }
    return result;
  }

  std::unordered_map<std::string, std::string> metadata_;
  std::string file_;
};

}  // namespace fxhooks::detail
