#include "core/tensor/value.h"

#include <ATen/ATen.h>

#include "core/tensor/map_tensors.h"
#include "support/files.h"

namespace lockstep::value_tests {

Value nested() {
  const Value inner = Value::Dict{{"text", "a\nb"}, {"x", at::ones({2})}};
  return Value::Dict{{"z", at::ones({1}).requires_grad_()}, {"a", Values{inner, 0.5}}};
}

TEST(NestedValue, KeepsTheOrderOfADict) {
  EXPECT_EQ(nested().describe(),
            R"({'z': float32 [1], 'a': ({'text': 'a\x0ab', 'x': float32 [2]}, 0.5)})");
  const std::vector<at::Tensor> tensors = nested().tensors();
  ASSERT_EQ(tensors.size(), 2);
  EXPECT_EQ(tensors[1].numel(), 2);
  EXPECT_EQ(nested().items().at(0).describe(), "float32 [1]");
  EXPECT_EQ(Value("alone").items().at(0).string(), "alone");
}

TEST(NestedValue, MapsEveryTensorInOrderAndNothingElse) {
  EXPECT_EQ(nested().detached().describe(), nested().describe());
  EXPECT_FALSE(nested().detached().tensors()[0].requires_grad());
  int64_t size = 7;
  const Value mapped = map_value(nested(), [&](const at::Tensor&) { return at::ones({size++}); });
  EXPECT_EQ(mapped.tensors().at(0).numel(), 7);
  EXPECT_EQ(mapped.tensors().at(1).numel(), 8);
  EXPECT_EQ(mapped.dict().at(1).first, "a");
}

TEST(NestedValue, NamesWhatTheWrongAccessorFinds) {
  EXPECT_INPUT_ERROR(Value("1").number(), "expected a number, but found '1'");
  EXPECT_INPUT_ERROR(Value(true).string(), "expected a string, but found true");
  EXPECT_INPUT_ERROR(Value(Values{}).dict(), "expected a dict, but found ()");
}

}  // namespace lockstep::value_tests
