// Both headers, to show that several source files can include them.
#include <fxhooks/hooked.h>
#include <fxhooks/model.h>

#include <iomanip>
#include <iostream>

#include "harness.h"

std::map<std::string, Case>& cases() {
  static std::map<std::string, Case> all;
  return all;
}

void expect_error(const std::string& text, const std::function<void()>& action) {
  std::string message = "no error";
  try {
    action();
  } catch (const c10::Error& error) {
    message = error.msg();
  }
  TORCH_CHECK(message.find(text) != std::string::npos, "Expected '", text, "', got: ", message);
}

void event(const std::string& name, const Tensors& tensors) {
  std::cout << std::setprecision(9) << "[\"" << name << '"';
  for (const auto& tensor : tensors) {
    if (!tensor.defined()) {
      std::cout << ", null";
      continue;
    }
    const auto values = tensor.detach().to(torch::kDouble).contiguous();
    std::cout << ", [" << tensor.sizes() << ", "
              << at::ArrayRef<double>(values.data_ptr<double>(), values.numel()) << ']';
  }
  std::cout << "]\n";
}

Tensor wave(at::IntArrayRef sizes, double phase) {
  const auto steps = torch::arange(c10::multiply_integers(sizes), torch::kFloat);
  return (steps * 0.7 + phase).sin().reshape(sizes);
}

void set_weights(torch::nn::Module& module) {
  const torch::NoGradGuard no_grad;
  double phase = 0;
  for (auto& parameter : module.parameters()) {
    parameter.copy_(wave(parameter.sizes(), ++phase));
  }
}

int main(int count, char** words) {
  try {
    cases().at(words[1])(Arguments(words + 2, words + count));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
