// Prints each layer's output shape and number of parameters, in the order of the calls.
#include <fxhooks/hooked.h>

#include <iomanip>
#include <iostream>

namespace nn = torch::nn;
using fxhooks::Hooked;

struct Net : nn::Module {
  Hooked<nn::Conv2d> conv = register_module("conv", Hooked<nn::Conv2d>(1, 8, 3));
  Hooked<nn::MaxPool2d> pool = register_module("pool", Hooked<nn::MaxPool2d>(2));
  Hooked<nn::Linear> fc = register_module("fc", Hooked<nn::Linear>(8 * 13 * 13, 10));

  torch::Tensor forward(const torch::Tensor& images) {
    return fc(pool(conv(images).relu()).flatten(1));
  }
};

auto print_row(std::string name) {
  return [name](nn::Module& module, const auto& /*inputs*/, torch::Tensor& output) {
    int64_t parameters = 0;
    for (const auto& parameter : module.parameters()) {
      parameters += parameter.numel();
    }
    std::cout << std::left << std::setw(6) << name << std::setw(16) << c10::str(output.sizes())
              << parameters << '\n';
  };
}

int main() {
  Net net;
  const auto handles = {net.conv->register_forward_hook(print_row("conv")),
                        net.pool->register_forward_hook(print_row("pool")),
                        net.fc->register_forward_hook(print_row("fc"))};
  net.forward(torch::randn({2, 1, 28, 28}));

  for (const auto& handle : handles) {
    handle.remove();
  }
  net.forward(torch::randn({2, 1, 28, 28}));  // Prints nothing.
}
