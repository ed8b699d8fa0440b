#include "recipe/python_session.h"

#include <c10/util/ScopeExit.h>

#include "config/code.h"
#include "core/log.h"

namespace lockstep {

PythonSession::PythonSession(const Recipe& recipe, const std::optional<Checkpoint>& start,
                             bool take_new_code) {
  if (!recipe.uses_python) return;
  Values uses;
  for (const CodeUse& use : code_uses(recipe.tree)) {
    if (!use.code.reference.empty()) uses.emplace_back(Values{use.where, use.key, use.code.text()});
  }
  const bool has_record = start && start->has("code.json");
  session_.emplace("Session",
                   Values{uses, has_record ? Value(fs::absolute(start->folder).string()) : Value(),
                          take_new_code, recipe.run.exact, recipe.run.precision == "fp64",
                          static_cast<int64_t>(Key(recipe.run.seed).fold("import").bits())});
}

void PythonSession::load() const {
  if (session_) session_->call("load");
}

std::vector<std::string> PythonSession::changes() const {
  std::vector<std::string> sentences;
  if (!session_) return sentences;
  for (const Value& change : session_->call("changes").items())
    sentences.push_back(change.string());
  return sentences;
}

void PythonSession::keep_in(RunFolder& folder) const {
  if (!session_) return;
  const Value files = session_->call("record");
  for (const auto& [name, bytes] : files.dict()) folder.keep_file(name, bytes.string());
}

bool needs_python(const fs::path& source, const std::vector<std::string>& overrides) {
  if (python::is_connected()) return false;
  log::set_quiet(true);
  const auto speak = c10::make_scope_exit([] { log::set_quiet(false); });
  try {
    fs::path file = source;
    if (is_run_folder(source)) {
      file /= "recipe.toml";
    } else if (names_a_run(source)) {
      file = find_checkpoint(source, Verify::kManifest).recipe_file();
    }
    return load_recipe(file, overrides).uses_python;
  } catch (const Error& error) {
    // After a fault that passes, the command would blame the lack of Python.
    if (error.code() == ExitCode::kFailed) throw;
    return false;  // The command itself reports this.
  }
}

}  // namespace lockstep
