// What only C++ can show of TorchScript networks: other devices, values and types of errors.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/library.h>

#include <new>

#include "models/architecture.h"
#include "models/torchscript/trace_devices.h"
#include "models/torchscript/values.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

namespace jit = torch::jit;

// As the tracer writes `x * 2 + table + zeros(x.size(0) * 2)[:1] + torch.tensor(1.5)`.
constexpr const char* kTraceOnCpu = R"(
graph(%x : Tensor, %two : Tensor, %table : Tensor, %literal : Tensor):
  %cpu : Device = prim::Constant[value="cpu"]()
  %none : NoneType = prim::Constant()
  %no : bool = prim::Constant[value=0]()
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %float : int = prim::Constant[value=6]()
  %batch : int = aten::size(%x, %zero)
  %boxed : Tensor = prim::NumToTensor(%batch)
  %factor : Tensor = aten::to(%two, %cpu, %float, %no, %no, %none)
  %doubled : Tensor = aten::mul(%boxed, %factor)
  %count : int = aten::Int(%doubled)
  %shape : int[] = prim::ListConstruct(%count)
  %zeros : Tensor = aten::zeros(%shape, %none, %none, %cpu, %no)
  %number : Tensor = aten::to(%literal, %cpu, %float, %no, %no, %none)
  %scaled : Tensor = aten::mul(%x, %two)
  %sum : Tensor = aten::add(%scaled, %table, %one)
  %all : (Tensor, Tensor, Tensor) = prim::TupleConstruct(%sum, %zeros, %number)
  return (%all))";

// A meta tensor has no values, so this fails if the host has to read one.
TEST(TraceDevices, TensorsMoveAndSizesStayOnTheHost) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::parseIR(kTraceOnCpu, graph.get());
  graph->setInsertPoint(graph->nodes().front());
  for (const at::Tensor& constant : {at::full({}, 2), at::ones({3}), at::full({}, 1.5)}) {
    graph->inputs()[1]->replaceAllUsesWith(graph->insertConstant(constant));
    graph->eraseInput(1);
  }
  move_trace_to_device({graph->nodes().begin(), graph->nodes().end()}, at::kMeta);

  jit::Stack stack = {at::empty({4, 3}, at::kMeta)};
  jit::InterpreterState(jit::Code(graph, "forward")).run(stack);
  const auto& results = stack.at(0).toTupleRef().elements();
  for (const c10::IValue& result : results) EXPECT_TRUE(result.toTensor().is_meta());
  EXPECT_EQ(results[1].toTensor().size(0), 8);
}

at::Tensor fail_as(const at::Tensor& x, int64_t kind) {
  TORCH_CHECK_WITH(OutOfMemoryError, kind != 0, "nothing is left");
  if (kind == 1) throw std::bad_alloc();
  TORCH_CHECK(kind != 2, "out of memory, says a wrong shape");
  return x;
}

TEST(ScriptErrors, KeepTheirTypesThroughTheInterpreter) {
  // Code that is compiled from C++ can name only the operators of ATen.
  torch::Library library(torch::Library::FRAGMENT, "aten", std::nullopt, __FILE__, __LINE__);
  library.def("fail_as", fail_as);
  jit::Module module("Failing");
  module.define(R"(
    def forward(self, x, kind: int):
        assert kind != 3, "out of memory, says the module"
        return torch.fail_as(x, kind)
  )");
  const TemporaryFolder folder;
  module.save((folder / "model.pt").string());
  const auto network =
      from_toml<std::shared_ptr<Architecture>>(
          fmt::format("type = 'torchscript'\nfile = '{}'", (folder / "model.pt").string()))
          ->build({Key(0), at::dtype(at::kFloat)});
  const auto call = [&](int64_t kind) { network->call("forward", {at::ones({1}), kind}); };

  EXPECT_THROW(call(0), c10::OutOfMemoryError);
  EXPECT_THROW(call(1), std::bad_alloc);
  EXPECT_THAT([&] { call(2); },
              ::testing::Throws<c10::Error>(::testing::Truly(
                  [](const auto& error) { return typeid(error) == typeid(c10::Error); })));
  EXPECT_THROW(call(3), c10::ValueError);
  EXPECT_NO_THROW(call(4));
}

class ScriptValues : public ::testing::Test {
 protected:
  ScriptValues() {
    module_.define(R"(
      def make(self, x, name: str):
          return {name: x, "twice": x + x}
      def subtract(self, batch: Dict[str, Tensor]):
          return batch["twice"] - batch["once"]
      def ends(self, items: List[Tensor], pair: Tuple[Tensor, Tensor]):
          return items[0], pair[1]
      def greet(self, name: Optional[str]):
          return "nobody" if name is None else name + "!", {1: 2}
    )");
  }

  Values call(const std::string& name, const Values& arguments, const ResultChoice& choice = {},
              const DictKeys& keys = {}) const {
    const jit::Method method = module_.get_method(name);
    return script_results(
        method(script_arguments(method.function().getSchema(), arguments, keys, at::kCPU)), choice);
  }
  Value whole_dict(const std::string& name) const {
    return call("make", {at::ones({1}), name}, {{"*"}}).at(0);
  }
  static float number_in(const Value& value) { return value.tensor().item<float>(); }

  jit::Module module_{"Values"};
};

TEST_F(ScriptValues, StringsPassBothWays) {
  EXPECT_EQ(Value(call("greet", {"you"})).describe(), "('you!', (2))");
  EXPECT_EQ(call("greet", {}).at(0).string(), "nobody");
  EXPECT_INPUT_ERROR(call("greet", {1.0}), "{ string = ");
  EXPECT_INPUT_ERROR(call("make", {"x", "y"}), "was given 'x' for 'x'");
}

TEST_F(ScriptValues, ADictPassesWholeAndByName) {
  const Value dict = whole_dict("once");
  EXPECT_EQ(dict.describe(), "{'once': float32 [1], 'twice': float32 [1]}");
  EXPECT_EQ(number_in(call("subtract", {dict}).at(0)), 1);
  EXPECT_EQ(number_in(call("subtract", {dict}, {}, {{"batch", {"twice", "once"}}}).at(0)), 1);
  EXPECT_EQ(number_in(call("make", {at::ones({1}), "once"}, {{"twice"}}).at(0)), 2);
}

TEST_F(ScriptValues, ADictStillServesAsTheListOfItsValues) {
  const Value dict = whole_dict("other");
  const Values ends = call("ends", {dict, dict});
  EXPECT_EQ(number_in(ends.at(0)), 1);
  EXPECT_EQ(number_in(ends.at(1)), 2);
  EXPECT_EQ(number_in(call("subtract", {dict}, {}, {{"batch", {"twice", "once"}}}).at(0)), -1);
  EXPECT_INPUT_ERROR(call("subtract", {Value(dict.items())}), "dict_keys.batch");
}

// A C++ module's method is described by the types of its parameters, and gets them by `to`.
TEST(CppValues, StringsAndDictsPassBothWays) {
  using Batch = c10::Dict<std::string, at::Tensor>;
  const c10::FunctionSchema schema(
      "forward", "",
      {c10::Argument("self"), c10::Argument("batch", c10::getTypePtrCopy<Batch>()),
       c10::Argument("mode", c10::getTypePtrCopy<std::string>())},
      {});
  const Values given = {Value::Dict{{"b", at::ones({1})}, {"a", at::ones({2})}}, "fast"};
  const auto arguments = script_arguments(schema, given, {}, at::kCPU);
  const auto returned = std::tuple(arguments[0].to<Batch>(), arguments[1].to<std::string>());
  EXPECT_EQ(Value(script_results(returned, {})).describe(), Value(given).describe());
}

}  // namespace
}  // namespace lockstep::testing
