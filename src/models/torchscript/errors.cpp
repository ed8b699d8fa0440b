#include "models/torchscript/errors.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <new>
#include <sstream>
#include <string_view>
#include <system_error>
#include <vector>

namespace lockstep {
namespace {

struct PythonFrame {
  std::string file;
  std::string line;
  std::string function;
  std::string code;  // The line's code, which a traced module lacks.
};

std::vector<std::string> lines_of_message(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string unindented(const std::string& line) {
  return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

// Reads `line` as START file BEFORE number AFTER function.
bool read_frame(const std::string& line, std::string_view start, std::string_view before,
                std::string_view after, PythonFrame& frame) {
  const size_t end = line.rfind(after);
  const size_t middle = line.rfind(before, end);
  if (!line.starts_with(start) || end == std::string::npos || middle == std::string::npos ||
      middle < start.size() || middle + before.size() >= end) {
    return false;
  }
  frame = {line.substr(start.size(), middle - start.size()),
           line.substr(middle + before.size(), end - middle - before.size()),
           line.substr(end + after.size()), ""};
  return frame.line.find_first_not_of("0123456789") == std::string::npos;
}

// The cause starts with a line such as "RuntimeError: ..." or "builtins.ValueError: ...".
bool starts_the_cause(const std::string& line) {
  const size_t colon = line.find(": ");
  return colon != std::string::npos && colon > 0 && line.find_first_of(" (\t") > colon;
}

bool is_users(const PythonFrame& frame) {
  return std::ranges::none_of(
      std::array{"/torch/nn/", "/torch/jit/", "/torch/functional.py", "/torch/_",
                 "/lockstep/script/", "<lockstep"},
      [&](const char* part) { return frame.file.find(part) != std::string::npos; });
}

}  // namespace

bool is_machine_failure(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         dynamic_cast<const std::system_error*>(&error) != nullptr ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const c10::AcceleratorError*>(&error) != nullptr ||
         dynamic_cast<const c10::DistError*>(&error) != nullptr;
}

std::string users_line_in_trace(const std::string& stack) {
  for (const std::string& line : lines_of_message(stack)) {
    PythonFrame frame;
    if (read_frame(line, "", "(", "): ", frame) && is_users(frame))
      return frame.file + ':' + frame.line;
  }
  return "";
}

std::string shorten_script_error(const std::string& message) {
  // The last traceback is that of the original code, where the file has it.
  const size_t start = message.rfind("Traceback of TorchScript");
  if (start == std::string::npos) return message;
  const std::vector<std::string> lines = lines_of_message(message.substr(start));
  std::vector<PythonFrame> frames;  // The innermost frame is first.
  std::string cause;
  for (size_t i = 1; i < lines.size(); ++i) {
    const std::string& line = lines[i];
    PythonFrame frame;
    if (!cause.empty() || starts_the_cause(line)) {
      if (!line.empty()) cause += (cause.empty() ? "" : " ") + unindented(line);
    } else if (read_frame(line, "  File \"", "\", line ", ", in ", frame)) {
      frames.insert(frames.begin(), frame);
    } else if (line.ends_with("<--- HERE") && !frames.empty()) {
      frames.front().code = unindented(lines[i - 1]);
    } else if (!line.starts_with(' ') && read_frame(line, "", "(", "): ", frame)) {
      frames.push_back(frame);  // A traced module lists its innermost frame first.
    }
  }
  if (frames.empty() || cause.empty()) return message;
  for (const std::string_view prefix : {"builtins.", "RuntimeError: "}) {
    if (cause.starts_with(prefix)) cause.erase(0, prefix.size());
  }
  const auto own = std::ranges::find_if(frames, is_users);
  const PythonFrame& frame = own != frames.end() ? *own : frames.front();
  return fmt::format("{}:{}, in {}: {}{}", frame.file, frame.line, frame.function,
                     frame.code.empty() ? "" : '`' + frame.code + "`: ", cause);
}

std::string explain_load_failure(const std::string& message) {
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (says("constants.pkl"))
    return "it holds no code, so it seems to come from torch.save or torch.export.save";
  if (says("zip archive") || says("istream reader failed"))
    return "it is no TorchScript archive, or is cut short";
  const std::vector<std::string> lines = lines_of_message(message);
  const auto first = std::ranges::find_if(lines, [](const auto& line) { return !line.empty(); });
  std::string cause = first == lines.end() ? "" : *first;
  if (says("Unknown builtin op") || says("Unknown type name"))
    return cause + " Only PyTorch's own operators are here, and none of an extension";
  return cause;
}

}  // namespace lockstep
