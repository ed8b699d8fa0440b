#include "tools/reference.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "loader/augment/augmentation.h"
#include "pipeline/metrics/metric.h"
#include "recipe/recipe.h"
#include "recipe/source.h"

namespace lockstep {
namespace {

struct Topic {
  std::string name;
  std::string summary;
  std::deque<Option> options;
};

struct TopicKind {
  std::string name;
  std::string title;
  std::vector<Topic> (*topics)();
};

template <class Base>
std::vector<Topic> topics_of_registry() {
  std::vector<Topic> topics;
  for (const auto& type : Base::registry().types())
    topics.push_back({type.name, type.summary, type.options()});
  return topics;
}

std::vector<Topic> topics_of_recipe() {
  std::vector<Topic> topics;
  for (const Option& table : describe_options<Recipe>())
    topics.push_back({table.key, table.doc, table.nested()});
  topics.push_back({"injectors",
                    "What every injector takes beside its `type` and that type's options.",
                    describe_options<InjectorSpec>()});
  topics.push_back({"losses", "What every loss takes beside its `type` and that type's options.",
                    describe_options<LossSpec>()});
  return topics;
}

const std::vector<TopicKind>& topic_kinds() {
  static const std::vector<TopicKind> kinds = {
      {"keys", "Recipe keys", topics_of_recipe},
      {"augmentations", "Augmentations", topics_of_registry<Augmentation>},
      {"networks", "Networks", topics_of_registry<Architecture>},
      {"injectors", "Injectors", topics_of_registry<Injector>},
      {"losses", "Losses", topics_of_registry<Loss>},
      {"metrics", "Metrics", topics_of_registry<Metric>},
      {"optimizers", "Optimisers", topics_of_registry<OptimizerType>},
      {"schedules", "Learning-rate schedules", topics_of_registry<Schedule>},
      {"scalars", "Schedules for a scalar option", topics_of_registry<ScalarSchedule>},
  };
  return kinds;
}

std::string table_cell(const std::string& text) {
  std::string cell;
  for (const char c : text) cell += c == '|' ? std::string("\\|") : std::string(1, c);
  return cell;
}

void write_options(const std::deque<Option>& options, const std::string& prefix, bool markdown,
                   std::string& out) {
  for (const Option& option : options) {
    const std::string key = prefix + option.key;
    const std::string type =
        option.rule().empty() ? option.type : option.type + ", " + option.rule();
    std::string start = option.default_value ? option.default_value->text() : "";
    if (start == "{}" || start == "[]") start.clear();
    if (markdown) {
      if (!start.empty()) start = '`' + start + '`';
      out +=
          fmt::format("| `{}` | {} | {} | {} |\n", key, table_cell(type),
                      option.is_required ? "required" : table_cell(start), table_cell(option.doc));
    } else {
      if (!start.empty()) start = "; default " + start;
      out += fmt::format("  {} ({}{})\n      {}\n", key, type,
                         option.is_required ? "; required" : start, option.doc);
    }
    // Injectors and losses have topics of their own, and may nest without end.
    const bool has_topic = option.type.ends_with("injector") || option.type.ends_with("loss");
    if (option.nested == nullptr || has_topic || std::ranges::count(prefix, '.') > 2) continue;
    write_options(option.nested(), key + (option.type.starts_with("table of") ? ".NAME." : "."),
                  markdown, out);
  }
}

std::string write_topic(const Topic& topic, bool markdown) {
  std::string out = markdown ? fmt::format("\n## {}\n\n{}\n", topic.name, topic.summary)
                             : fmt::format("{}: {}\n", topic.name, topic.summary);
  if (markdown && !topic.options.empty())
    out += "\n| Option | Type | Default | Meaning |\n|---|---|---|---|\n";
  write_options(topic.options, "", markdown, out);
  return markdown ? out : out + '\n';
}

std::vector<std::string> topic_names(const TopicKind& kind) {
  std::vector<std::string> names;
  for (const Topic& topic : kind.topics()) names.push_back(topic.name);
  return names;
}

}  // namespace

std::vector<std::string> reference_kinds() {
  std::vector<std::string> names;
  for (const TopicKind& kind : topic_kinds()) names.push_back(kind.name);
  return names;
}

std::string reference_overview() {
  std::string out = fmt::format("recipes: {}\n", fmt::join(shipped_recipe_names(), ", "));
  for (const TopicKind& kind : topic_kinds())
    out += fmt::format("{}: {}\n", kind.name, fmt::join(topic_names(kind), ", "));
  return out + "\n`lockstep list KIND [NAME]` shows the options.\n";
}

std::string reference(const std::string& kind, const std::string& name, bool markdown) {
  if (kind == "recipes") return fmt::format("{}\n", fmt::join(shipped_recipe_names(), "\n"));
  const auto found = std::ranges::find_if(topic_kinds(), [&](const TopicKind& known) {
    return known.name == kind || known.name == kind + "s" || known.name == kind + "es";
  });
  if (found == topic_kinds().end())
    fail_input("unknown kind '{}'; {}", kind, suggest(kind, reference_kinds()));
  std::string out;
  for (const Topic& topic : found->topics()) {
    if (name.empty() || name == topic.name) out += write_topic(topic, markdown);
  }
  if (out.empty())
    fail_input("the {} include no '{}'; {}", found->name, name, suggest(name, topic_names(*found)));
  if (!markdown) return out;
  return fmt::format(
      "# {}\n\nWritten by `lockstep list {} --markdown`, from the options' declarations.\n{}",
      found->title, found->name, out);
}

}  // namespace lockstep
