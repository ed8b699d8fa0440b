#include "models/aesfa/aesfa.h"

namespace lockstep {

void aesfa::Shape::declare(Options& options) {
  options.add("channels", channels, "The first layer's width; the codes are four times as wide.")
      .at_least(2)
      .at_most(1024);
  options.add("alpha", alpha, "The share of each layer's channels that is in the low band.");
  options
      .add("style_kernel", style_kernel,
           "The side of a style code, and of the kernels predicted from it; odd.")
      .at_least(1)
      .at_most(15);
}

void aesfa::Shape::validate() {
  const auto blame = [](const char* key, const auto& check) {
    try {
      check();
    } catch (const InputError& error) {
      throw OptionError(key, error.what());
    }
  };
  blame("alpha", [&] { widths(1); });
  blame("style_kernel", [&] { require_odd_kernel(style_kernel); });
}

void add_aesfa(Registry<Architecture>& all) {
  all.add<aesfa::EncoderOptions>(
      "aesfa_encoder",
      "Turns pictures into AesFA's content codes or, by its method `style`, style codes.");
  all.add<aesfa::DecoderOptions>("aesfa_decoder",
                                 "Paints an AesFA content code in the style of a style code.");
}

}  // namespace lockstep
