#pragma once

#include <functional>
#include <string>
#include <vector>

#include "nn/module.h"

namespace lockstep::features {

/// One step of a pretrained network, whose output can be tapped.
struct Step {
  std::string tap;
  /// The keys of its weights start with one of these.
  std::vector<std::string> prefixes;
  /// Registers its weights, and returns the step. That applies a ReLU too if it is told to.
  std::function<std::function<at::Tensor(const at::Tensor&, bool relu)>(const Scope&)> build;

  /// A step that is a ReLU alone, which the one before can do in passing.
  bool is_relu() const { return !build; }
};

/// A family of weights files. The first step takes pictures in [0, 1].
struct Backbone {
  std::vector<Step> steps;
  std::vector<std::string> usual_taps;
  std::vector<std::string> unused_keys;  ///< Patterns: classifiers and counters.
  std::string advice;                    ///< How to get the file.
};

/// VGG-19 (Simonyan and Zisserman, 2015), as torchvision and timm store it.
Backbone vgg19();
/// VGG-19 with Gatys and others' rescaled weights, as Huang and Belongie (2017) store it.
Backbone normalised_vgg19();
/// ResNet-18 (He, Zhang, Ren and Sun, 2016), as torchvision and timm store it.
Backbone resnet18();

}  // namespace lockstep::features
