#include "config/registry.h"

#include <algorithm>

#include "core/text.h"

namespace lockstep {

std::deque<Option> RegistryBase::Type::options() const {
  const auto component = make();
  Options declared;
  component->declare(declared);
  return declared.all();
}

void RegistryBase::add_type(Type type) {
  const auto place = std::ranges::lower_bound(types_, type.name, {}, &Type::name);
  if (place != types_.end() && place->name == type.name) {
    fail("the {} type '{}' is registered twice", kind_, type.name);
  }
  types_.insert(place, std::move(type));
}

std::shared_ptr<Component> RegistryBase::read_component(Node& table, const Place& place,
                                                        const DeclareMore& common) const {
  if (table.as<Node::Table>() == nullptr) fail_type(table, "a table such as { type = \"...\" }");
  std::vector<std::string> names;
  names.reserve(types_.size());
  for (const Type& type : types_) names.push_back(type.name);
  const Node* given = table.find("type");
  if (given == nullptr || given->as<std::string>() == nullptr) {
    fail_input("needs a 'type' that names the {}; {}", kind_, suggest("", names));
  }
  std::string name = *given->as<std::string>();
  const auto type = std::ranges::find(types_, name, &Type::name);
  if (type == types_.end()) {
    fail_option("type", "unknown {} '{}'; {}", kind_, name, suggest(name, names));
  }

  auto component = type->make();
  Options options;
  options.add("type", name, "");
  if (common) common(options);
  component->declare(options);
  options.read(table, place, [&] { component->validate(); });
  return component;
}

}  // namespace lockstep
